#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/native/models/cpu_operators.h"
#include "worker/native/models/dropout.h"

namespace regatta {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Adds the bias and applies ReLU. A NaN passes, as in ATen.
__attribute__((target_clones("avx2", "default"))) void Activate(const float* __restrict bias,
                                                                int64_t rows, int64_t width,
                                                                float* __restrict values) {
  for (int64_t row = 0; row < rows; ++row, values += width) {
    for (int64_t i = 0; i < width; ++i) {
      const float sum = values[i] + bias[i];
      values[i] = sum < 0 ? 0 : sum;
    }
  }
}

// An output is zero wherever ReLU or dropout stopped it, so it stands in for both masks.
__attribute__((target_clones("avx2", "default"))) void PassBack(
    const float* __restrict outputs, const float* __restrict gradient, float kept, int64_t rows,
    int64_t width, float* __restrict passed, float* __restrict bias_sums) {
  for (int64_t row = 0; row < rows * width; row += width) {
    for (int64_t i = 0; i < width; ++i) {
      const float scaled = gradient[row + i] * kept;
      passed[row + i] = outputs[row + i] == 0 ? 0 : scaled;
      bias_sums[i] += passed[row + i];
    }
  }
}

// NOLINTBEGIN(readability-identifier-naming): autograd calls these by name.
class FusedDense : public torch::autograd::Function<FusedDense> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias, double dropout) {
    at::Tensor output = Multiply(input, weight.t());
    const std::span values(output.data_ptr<float>(), output.numel());
    Activate(bias.data_ptr<float>(), output.size(0), output.size(1), values.data());
    if (dropout > 0) ApplyMask(NextMaskSeed(), dropout, values);
    context->save_for_backward({input, weight, output});
    context->saved_data["kept"] = 1 / (1 - dropout);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor gradient = outputs[0].contiguous();
    const at::Tensor passed = at::empty(gradient.sizes());
    const at::Tensor bias_sums = at::zeros({gradient.size(1)});
    PassBack(saved[2].data_ptr<float>(), gradient.data_ptr<float>(),
             static_cast<float>(context->saved_data["kept"].toDouble()), gradient.size(0),
             gradient.size(1), passed.data_ptr<float>(), bias_sums.data_ptr<float>());
    // The weight's gradient is laid out as the weight is.
    const at::Tensor weight_sums = saved[1].is_contiguous() ? Multiply(passed.t(), saved[0])
                                                            : Multiply(saved[0].t(), passed).t();
    return {context->needs_input_grad(0) ? at::mm(passed, saved[1]) : at::Tensor(), weight_sums,
            bias_sums, at::Tensor()};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor CpuOperators::DenseBlock(const at::Tensor& x, const at::Tensor& weight,
                                    const at::Tensor& bias, double dropout) const {
  if (Takes(x)) return FusedDense::apply(x, weight, bias, dropout);
  return Operators::DenseBlock(x, weight, bias, dropout);
}

}  // namespace regatta
