#pragma once

#include "coordinator/aggregation/client_updates.h"
#include "coordinator/aggregation/trust.h"

namespace regatta {

struct Mixed {
  uint32_t digest = 0;
  // Empty under an `aggregation`.
  Matrix trust;
};

// Writes round `round` of a `personalized` job to `out`: every client's tensors, as in `last`. All
// are mixed from the updates as they arrived. A client without one keeps what it had, and private
// and frozen tensors are only copied. Sums are in double precision, in the clients' order.
//
// `scores` is for trust by validation or predictions. DataLoss: a file is damaged.
absl::StatusOr<Mixed> MixClients(const v1::JobSpec& spec, uint64_t round, TensorReader& last,
                                 std::span<ClientUpdate> updates, Matrix scores, const Path& out);

}  // namespace regatta
