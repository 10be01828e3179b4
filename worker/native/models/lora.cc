#include "worker/native/models/lora.h"

#include <ATen/ops/arange.h>
#include <c10/core/GradMode.h>

namespace regatta {
namespace {

// A mask of the components below `rank`. Masks are used in place of slices, so that the host never
// has to read the rank from a GPU.
at::Tensor Below(const Adapter& adapter, const at::Tensor& rank) {
  return at::arange(adapter.a.size(0), rank.options()).lt(rank);
}

at::Tensor ActiveRank(const Adapter& adapter) {
  return adapter.active_rank.defined() ? adapter.active_rank
                                       : adapter.a.new_full({}, adapter.a.size(0), at::kLong);
}

}  // namespace

at::Tensor Adapter::PrunedRank(double keep) const {
  // Adding 1e-9 keeps 0.29 of 100 from rounding down to 28.
  return ActiveRank(*this).to(at::kDouble).mul(keep).add(1e-9).to(at::kLong).clamp_min(1);
}

at::Tensor Adapter::Tail(double keep) const {
  const at::Tensor tail =
      Below(*this, ActiveRank(*this)).logical_xor(Below(*this, PrunedRank(keep)));
  return a.mul(tail.unsqueeze(1)).norm().mul(b.mul(tail).norm());
}

void Adapter::Mask() const {
  const c10::NoGradGuard no_grad;
  const at::Tensor used = Below(*this, active_rank);
  a.mul_(used.unsqueeze(1));
  b.mul_(used);
}

}  // namespace regatta
