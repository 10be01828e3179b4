#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// A low-rank change to one linear layer.
struct Adapter {
  // [rank, in] and [out, rank]. Undefined if the layer has no adapter.
  at::Tensor a;
  at::Tensor b;
  // Under `hetlora`: how many of the rank's components are in use. Otherwise undefined.
  at::Tensor active_rank = {};

  // The rank that pruning would leave: the share `keep` of the active rank, and at least 1.
  at::Tensor PrunedRank(double keep) const;
  // The product of the two factors' norms, over the components that pruning would take away.
  at::Tensor Tail(double keep) const;
  // Sets the components that are not in use to zero.
  void Mask() const;
};

}  // namespace regatta
