#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>

namespace regatta {

// A batch's loss, and where its backward pass starts.
struct Objective {
  // The sum over the samples. A sequence's loss is the mean over its tokens.
  at::Tensor loss_sum;
  // In an evaluation: how many labels were predicted rightly, if they are classes.
  at::Tensor correct = {};
  // In an evaluation: a row of outputs for each sample, if the model gives them.
  at::Tensor outputs = {};
  at::Tensor root = {};
  at::Tensor root_gradient = {};
};

// A BatchNorm layer's tensors.
struct BatchNormLayer {
  static constexpr double kMomentum = 0.1;
  static constexpr double kEpsilon = 1e-5;

  at::Tensor scale;
  at::Tensor shift;
  // The running statistics. Where they are undefined, only the batch's own are used.
  at::Tensor mean = {};
  at::Tensor variance = {};
  at::Tensor batches = {};
};

// The operations that the built-in models are made of. This class computes them with ATen, on any
// device, and is what the faster ones are checked against. A subclass overrides those that it has
// kernels for, and leaves to this class any input that its kernels do not take.
class Operators {
 public:
  virtual ~Operators() = default;

  // `x` is [rows, in]. `weight` is [out, in], or [in, out] if `transposed`. `bias` may be
  // undefined.
  virtual at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                            bool transposed) const;
  // Dropout(ReLU(Linear(x))).
  virtual at::Tensor DenseBlock(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& bias, double dropout) const;

  // max_pool2d(relu(conv2d(x, weight, bias, padding=1)), 2) for a 3 by 3 kernel. `format` is the
  // layout that the next layer would like.
  virtual at::Tensor ConvBlock(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias, at::MemoryFormat format) const;
  // conv2d for 1 by 1 filters and a stride of 1.
  virtual at::Tensor PointwiseConv(const at::Tensor& x, const at::Tensor& filters) const;
  // Normalises `x`, adds `shortcut` if that is defined, and applies ReLU if asked. With `measure`
  // it uses the batch's statistics, and updates the running ones.
  virtual at::Tensor BatchNorm(const at::Tensor& x, const BatchNormLayer& layer, bool measure,
                               const at::Tensor& shortcut, bool relu) const;
  // With a window of 3, a stride of 2 and a padding of 1.
  virtual at::Tensor MaxPool(const at::Tensor& x) const;

  // A transformer's residual stream `x`, plus a branch's output.
  virtual at::Tensor AddResidual(const at::Tensor& x, const at::Tensor& delta) const;
  // Gives x + delta, or x if `delta` is undefined, and the norm of that. With a `shift` it is
  // LayerNorm, and without one RMSNorm.
  virtual std::pair<at::Tensor, at::Tensor> AddAndNorm(const at::Tensor& x, const at::Tensor& delta,
                                                       const at::Tensor& scale,
                                                       const at::Tensor& shift,
                                                       double epsilon) const;
  // GELU in its tanh form.
  virtual at::Tensor Gelu(const at::Tensor& x) const;
  virtual at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up) const;
  // Rotary positions. `heads` is [samples, heads, tokens, size], and the others [tokens, size / 2].
  virtual at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos,
                            const at::Tensor& sin) const;
  // Causal attention, on heads shaped as for Rotate. Several heads of `query` may share one head of
  // `key` and `value`.
  virtual at::Tensor Attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            double dropout) const;
  // Model::Score for a language model: the cross-entropy of `hidden` [samples, tokens, width] times
  // `table` [vocabulary, width]. The logits of a whole batch would take most of the memory, so this
  // handles some of the tokens at a time and works out their gradients at once. The table's
  // gradient is added to its `grad`, unless the table is frozen.
  virtual Objective ScoreTokens(const at::Tensor& hidden, const at::Tensor& table,
                                const at::Tensor& labels, std::optional<double> weight,
                                at::ScalarType compute_type) const;

 protected:
  // Writes left * right to `out`, or adds it there, outside the autograd graph. When adding, `out`
  // may be of a wider type.
  virtual void Product(at::Tensor out, const at::Tensor& left, const at::Tensor& right,
                       bool add) const;
};

const Operators& AtenOperators();

}  // namespace regatta
