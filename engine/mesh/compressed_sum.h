#pragma once

#include "common/numeric/codec.h"
#include "engine/mesh/host_group.h"

namespace regatta {

// The sum of every rank's float32 `values`, the same to the bit on all of them. Each rank adds up
// one part and sends it round, so the traffic is an all-reduce's, in codes. `values` is left
// holding what this rank's two encodings failed to say. Needs more than one rank.
absl::StatusOr<HostBytes> CompressedSum(Codec codec, const HostBytes& values, HostGroup& group);

}  // namespace regatta
