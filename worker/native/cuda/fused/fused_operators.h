#pragma once

#include "worker/native/models/operators.h"

namespace regatta {

// The operators of the tuned GPU path, built on the kernels of worker/native/cuda/kernels/. They
// apply within an Autocast scope of bfloat16, and return the types that ATen's operators would
// there. The exception is a norm's output, which is already bfloat16, as the product after it
// needs.
class FusedOperators final : public Operators {
 public:
  // In linear.cc.
  at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                    bool transposed) const override;
  Objective ScoreTokens(const at::Tensor& hidden, const at::Tensor& table, const at::Tensor& labels,
                        std::optional<double> weight, at::ScalarType compute_type) const override;

  // In images.cc.
  at::Tensor ConvBlock(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       at::MemoryFormat format) const override;
  at::Tensor BatchNorm(const at::Tensor& x, const BatchNormLayer& layer, bool measure,
                       const at::Tensor& shortcut, bool relu) const override;
  at::Tensor MaxPool(const at::Tensor& x) const override;

  // In transformer.cc.
  at::Tensor AddResidual(const at::Tensor& x, const at::Tensor& delta) const override;
  std::pair<at::Tensor, at::Tensor> AddAndNorm(const at::Tensor& x, const at::Tensor& delta,
                                               const at::Tensor& scale, const at::Tensor& shift,
                                               double epsilon) const override;
  at::Tensor Gelu(const at::Tensor& x) const override;
  at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up) const override;
  at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos,
                    const at::Tensor& sin) const override;
  at::Tensor Attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    double dropout) const override;
};

}  // namespace regatta
