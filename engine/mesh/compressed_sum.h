#pragma once

#include "common/numeric/codec.h"
#include "engine/mesh/host_group.h"

namespace regatta {

// The sum of every rank's float32 `values`, the same to the bit on all ranks. Each rank adds up one
// part and sends it to the others, so the traffic is that of an all-reduce, but compressed.
// `values` is left holding the error of this rank's two encodings. Needs more than one rank.
absl::StatusOr<HostBytes> CompressedSum(Codec codec, const HostBytes& values, HostGroup& group);

}  // namespace regatta
