#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/tensor_file.h"
#include "coordinator/aggregation/private_mean.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

struct UpdateFile {
  // The file's layout is the UpdateLayout of those tensors of the global model that travel between
  // the hub and the workers. A shard's state may follow.
  TensorReader reader;
  uint64_t samples = 0;
  // Multiplies the update's weight. It is ignored if it is zero for every update.
  double weight_per_sample = 1;
  // The shard whose stored state is replaced by the state in this update. If the update has none,
  // the stored state is removed.
  std::optional<uint32_t> state_of = {};
};

// The tensor of a round's file that holds a shard's state.
std::string ShardStateName(uint32_t shard);

// Writes the next global model to `out`, and gives its digest. It streams, so its memory depends
// on neither the model's size nor the number of updates.
//
// Floating tensors are aggregated in double precision, in the order given, and keep their dtype.
// Only parameters get the outer optimiser's step number `outer_step`; its state is kept in the
// same file. Integer tensors take the maximum. Under a robust aggregator, buffers of both kinds
// first lose their extreme values. With no updates, the model stays as it is.
//
// A private job's updates are the integers of changes.h. `opening` then gives their mean, which
// integer tensors take too.
//
// DataLoss: a file is damaged. InvalidArgument: the result is not finite, or the aggregator has too
// few updates.
absl::StatusOr<uint32_t> MergeUpdates(const v1::JobSpec& spec, uint64_t outer_step,
                                      TensorReader& global, std::vector<UpdateFile>& updates,
                                      const Path& out, const Opening& opening = {});

}  // namespace regatta
