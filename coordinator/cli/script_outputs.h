// Handles the files that the scripts of `coordinator run` write in `run.out_dir`. They lie in the
// run's state folder, which has the only copy.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

// Links the worker's output folder to one that all workers share, so that no file depends on which
// script is the main one.
absl::Status ShareOutputs(const Path& state, const std::string& worker);

// Copies the job's files to `staging`: the shared ones, or each site's own. Returns the text to
// print once they are in `out`. If they cannot be copied, RescueOutputs moves them instead.
absl::StatusOr<std::string> StageOutputs(const Path& state, const Path& staging, const Path& out);

// Moves any files to a new folder of `out`, for a job that has no results. False if that fails.
bool RescueOutputs(const Path& state, const Path& out);

}  // namespace regatta
