// The job that `coordinator run` submits, made from the one that it is given.
#pragma once

#include <optional>

#include "coordinator/cli/coordinator_client.h"
#include "coordinator/cli/run.h"

namespace regatta {

struct LocalJob {
  Submission submission;
  // The job without what only spreads it over this machine's processes.
  v1::JobSpec identity;
  // With a caller, whose files stay where they are: the job to show in the results.
  std::optional<v1::JobSpec> as_given;
};

// InvalidArgument if the job, or a flag, does not suit `run`.
absl::StatusOr<LocalJob> LoadLocalJob(const RunOptions& options, uint32_t cores);

}  // namespace regatta
