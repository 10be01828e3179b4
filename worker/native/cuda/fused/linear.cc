// Matrix products whose weight gradients come out in float32, so that no pass has to widen them.
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "worker/native/cuda/fused/arguments.h"
#include "worker/native/cuda/fused/fused_operators.h"

namespace regatta {
namespace fused {
namespace {

// 512 MiB of logits at a time.
constexpr int64_t kLogits = 1 << 28;
// cuBLAS's fastest kernels need aligned rows, and GPT-2 has 50,257 tokens.
constexpr int64_t kAlignment = 128;

int64_t RoundedUp(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// left * right in float32, added to `sum` in place if that is defined. Only CUDA's products widen
// by themselves.
at::Tensor WideProduct(const at::Tensor& left, const at::Tensor& right, at::Tensor sum = {}) {
  if (!left.is_cuda()) {
    const at::Tensor product = at::mm(left.to(at::kFloat), right.to(at::kFloat));
    return sum.defined() ? sum.add_(product) : product;
  }
  return sum.defined() ? at::addmm_out(sum, sum, left, right, at::kFloat)
                       : at::mm(left, right, at::kFloat);
}

at::Tensor SumOfRows(const at::Tensor& x) {
  const auto width = static_cast<int>(x.size(1));
  if (width % kernels::kPack != 0) return x.sum(0, /*keepdim=*/false, at::kFloat);
  const at::Tensor scratch = NewFloats({kernels::ScratchValues(x.size(0), width)}, x);
  at::Tensor sums = NewFloats({width}, x);
  kernels::SumRows(Address(x), x.size(0), width, Floats(scratch), Floats(sums));
  return sums;
}

// NOLINTBEGIN(readability-identifier-naming): autograd calls these by name.
class Affine : public Function<Affine> {
 public:
  // `weight` is passed only so that it gets the gradient. `narrow` is its bfloat16 copy, as [in,
  // out].
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& /*weight*/, const at::Tensor& narrow,
                            const Optional& bias, bool transposed) {
    context->save_for_backward({x, narrow});
    context->saved_data["biased"] = bias.has_value();
    context->saved_data["transposed"] = transposed;
    return bias ? at::addmm(bias->to(at::kBFloat16), x, narrow) : at::mm(x, narrow);
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& narrow = saved[1];
    const at::Tensor gradient = Dense(outputs[0]);
    variable_list inputs(5);
    if (context->needs_input_grad(0)) inputs[0] = at::mm(gradient, narrow.t());
    if (context->needs_input_grad(1)) {
      // The gradient is laid out as the weight is, or autograd would copy it.
      inputs[1] =
          narrow.is_contiguous() ? WideProduct(x.t(), gradient) : WideProduct(gradient.t(), x).t();
      if (!context->saved_data["transposed"].toBool()) inputs[1] = inputs[1].t();
    }
    if (context->saved_data["biased"].toBool() && context->needs_input_grad(3))
      inputs[3] = SumOfRows(gradient);
    return inputs;
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace
}  // namespace fused

at::Tensor FusedOperators::Linear(const at::Tensor& x, const at::Tensor& weight,
                                  const at::Tensor& bias, bool transposed) const {
  if (Autocast::TypeOn(x.device().type()) != at::kBFloat16 || x.dim() != 2 || x.numel() == 0)
    return Operators::Linear(x, weight, bias, transposed);
  // This uses Autocast's copy, because that is the one that `fsdp` frees between the forward and
  // the backward pass.
  const at::Tensor narrow = Autocast::CopyOf(weight).detach();
  return fused::Affine::apply(x.to(at::kBFloat16), weight, transposed ? narrow : narrow.t(),
                              fused::IfDefined(bias), transposed);
}

Objective FusedOperators::ScoreTokens(const at::Tensor& hidden, const at::Tensor& table,
                                      const at::Tensor& labels, std::optional<double> weight,
                                      at::ScalarType compute_type) const {
  if (!weight || compute_type != at::kBFloat16)
    return Operators::ScoreTokens(hidden, table, labels, weight, compute_type);
  const c10::NoGradGuard no_grad;
  const auto length = static_cast<double>(hidden.size(1));
  const at::Tensor inputs = hidden.flatten(0, 1).to(at::kBFloat16);
  const at::Tensor targets = labels.contiguous();
  const int64_t rows = inputs.size(0);
  const int64_t classes = table.size(0);
  const int64_t stride = fused::RoundedUp(classes, fused::kAlignment);
  const at::Tensor weights = at::empty({stride, table.size(1)}, inputs.options());
  weights.narrow(0, 0, classes).copy_(table);
  weights.narrow(0, classes, stride - classes).zero_();
  // There are at least two chunks, so that the small batches of `worker check` take the same code
  // as large ones.
  const int64_t chunks =
      std::max<int64_t>(2, fused::RoundedUp(rows * stride, fused::kLogits) / fused::kLogits);
  const int64_t chunk = fused::RoundedUp(rows, chunks * fused::kAlignment) / chunks;

  const at::Tensor losses = fused::NewFloats({rows}, inputs);
  const at::Tensor gradient = at::empty_like(inputs);
  at::Tensor of_table;
  for (int64_t begin = 0; begin < rows; begin += chunk) {
    const int64_t count = std::min(chunk, rows - begin);
    const at::Tensor x = inputs.narrow(0, begin, count);
    const at::Tensor logits = x.mm(weights.t());
    kernels::CrossEntropy(fused::Address(logits), targets.data_ptr<int64_t>() + begin,
                          fused::Floats(losses) + begin, count, static_cast<int>(classes),
                          static_cast<int>(stride), static_cast<float>(*weight / length));
    Product(gradient.narrow(0, begin, count), logits, weights, /*add=*/false);
    if (table.requires_grad()) of_table = fused::WideProduct(logits.t(), x, of_table);
  }
  if (table.requires_grad()) {
    of_table = of_table.narrow(0, 0, classes);
    table.mutable_grad() = table.grad().defined() ? table.grad().add_(of_table) : of_table;
  }
  return {.loss_sum = losses.sum(at::kDouble).div(length),
          .root = hidden,
          .root_gradient = gradient.view(hidden.sizes()).to(hidden.scalar_type())};
}

}  // namespace regatta
