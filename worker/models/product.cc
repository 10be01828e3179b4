#include "worker/models/product.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "worker/models/small_product.h"

namespace regatta {
namespace {

bool TrySmall(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool add) {
  if (!left.is_cpu() || left.scalar_type() != at::kFloat || at::get_num_threads() > 1 ||
      !right.is_contiguous() || !out.is_contiguous()) {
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

at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor out = at::empty({left.size(0), right.size(1)}, left.options());
  MultiplyInto(out, left, right);
  return out;
}

void MultiplyInto(at::Tensor out, const at::Tensor& left, const at::Tensor& right) {
  if (!TrySmall(out, left, right, /*add=*/false)) at::mm_out(out, left, right);
}

void AddProduct(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right) {
  if (out.scalar_type() != left.scalar_type()) {
    out.add_(at::mm(left, right));
  } else if (!TrySmall(out, left, right, /*add=*/true)) {
    out.addmm_(left, right);
  }
}

}  // namespace regatta
