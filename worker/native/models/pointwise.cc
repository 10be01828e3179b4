#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/native/cpu_kernels/relayout.h"
#include "worker/native/models/cpu_operators.h"

namespace regatta {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A row for each pixel.
at::Tensor RowsOf(const at::Tensor& images) {
  return images.permute({0, 2, 3, 1}).reshape({-1, images.size(1)});
}

at::Tensor ImagesOf(const at::Tensor& rows, const at::Tensor& like) {
  return rows.view({like.size(0), like.size(2), like.size(3), -1}).permute({0, 3, 1, 2});
}

// NOLINTBEGIN(readability-identifier-naming): autograd calls these by name.
class Pointwise : public torch::autograd::Function<Pointwise> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& filters) {
    context->save_for_backward({input, filters});
    return ImagesOf(Multiply(RowsOf(input), LaidOut(filters.flatten(1).t())), input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor gradient = RowsOf(outputs[0]);
    return {ImagesOf(Multiply(gradient, saved[1].flatten(1)), saved[0]),
            Multiply(gradient.t(), RowsOf(saved[0])).view(saved[1].sizes())};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor CpuOperators::PointwiseConv(const at::Tensor& x, const at::Tensor& filters) const {
  if (Takes(x) && at::get_num_threads() == 1) return Pointwise::apply(x, filters);
  return Operators::PointwiseConv(x, filters);
}

}  // namespace regatta
