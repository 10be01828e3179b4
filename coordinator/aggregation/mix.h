#pragma once

#include "coordinator/aggregation/client_updates.h"
#include "coordinator/aggregation/trust.h"

namespace regatta {

struct Mixed {
  uint32_t digest = 0;
  // Empty if the job sets `aggregation` rather than `trust`.
  Matrix trust;
};

// Writes round `round` of a `personalized` job to `out`: every client's tensors, as in `last`.
// Every client's tensors are mixed from the updates as they arrived, never from tensors already
// mixed. A client without an update keeps what it had, and private and frozen tensors are only
// copied. Sums are in double precision, in the clients' order.
//
// `scores` is for trust by validation or predictions. DataLoss: a file is damaged.
absl::StatusOr<Mixed> MixClients(const v1::JobSpec& spec, uint64_t round, TensorReader& last,
                                 std::span<ClientUpdate> updates, Matrix scores, const Path& out);

}  // namespace regatta
