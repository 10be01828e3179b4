#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "worker/native/cpu_kernels/small_product.h"
#include "worker/native/models/cpu_operators.h"

namespace regatta {
namespace {

bool TrySmall(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool add) {
  if (!left.is_cpu() || left.scalar_type() != at::kFloat || at::get_num_threads() > 1 ||
      out.scalar_type() != at::kFloat || !right.is_contiguous() || !out.is_contiguous()) {
    return false;
  }
  const SmallProduct product{
      left.size(0),   left.size(1),   right.size(1),           left.data_ptr<float>(),
      left.stride(0), left.stride(1), right.data_ptr<float>(), add};
  if (!product.Applies()) return false;
  product.Write(out.data_ptr<float>());
  return true;
}

}  // namespace

void CpuOperators::Product(at::Tensor out, const at::Tensor& left, const at::Tensor& right,
                           bool add) const {
  if (!TrySmall(out, left, right, add)) Operators::Product(std::move(out), left, right, add);
}

const CpuOperators& OwnCpuOperators() {
  static const CpuOperators kOperators;
  return kOperators;
}

at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor out = at::empty({left.size(0), right.size(1)}, left.options());
  OwnCpuOperators().Product(out, left, right, /*add=*/false);
  return out;
}

}  // namespace regatta
