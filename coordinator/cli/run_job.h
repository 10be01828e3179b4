// The job that `coordinator run` submits, made from the one that it is given.
#pragma once

#include <optional>

#include "coordinator/cli/coordinator_client.h"
#include "coordinator/cli/run.h"

namespace regatta {

struct LocalJob {
  Submission submission;
  // The job without the settings that only spread it over this machine's processes. A later run
  // with the same identity can go on from this one.
  v1::JobSpec identity;
  // The job to show in the results. It is set only for a caller (see RunOptions), whose job is
  // submitted in a rewritten form and without its files.
  std::optional<v1::JobSpec> as_given;
};

// InvalidArgument if the job, or a flag, does not suit `run`.
absl::StatusOr<LocalJob> LoadLocalJob(const RunOptions& options, uint32_t cores);

}  // namespace regatta
