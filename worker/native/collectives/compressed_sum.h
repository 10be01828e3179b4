#pragma once

#include "absl/status/statusor.h"
#include "common/numeric/codec.h"
#include "worker/native/collectives/group.h"

namespace regatta {

// The sum of every rank's `values` (flat float32, on the host), the same to the bit on all of them.
// Each rank adds up one part and sends it round, so the traffic is an all-reduce's, in codes.
// `values` is left holding what this rank's two encodings failed to say. Needs more than one rank.
absl::StatusOr<at::Tensor> CompressedSum(Codec codec, const at::Tensor& values, Group& group);

}  // namespace regatta
