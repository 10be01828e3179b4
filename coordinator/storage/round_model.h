// How a commit's updates become the tensors of its round.
#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "coordinator/aggregation/mix.h"
#include "coordinator/core/disk_op.h"

namespace regatta {

struct RoundPaths {
  // The tensors of the commit's base, if it has one.
  Path base;
  // Where to write the round's tensors.
  Path model;
  // Where to write the attachments, if any came with a job's starting weights.
  Path attachments;
};

// Writes the round's tensors to `paths.model`. It syncs nothing, and may move the commit's uploads
// away. DataLoss if a file is damaged.
absl::StatusOr<Mixed> WriteRoundModel(const Commit& commit, const RoundPaths& paths);

}  // namespace regatta
