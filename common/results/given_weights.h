#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// The safetensors file that the job's `model.init_from` stands for, from the job file's `folder`.
// It may name that file, a folder of results or of an adapter, or the model.pt of results.
// InvalidArgument if it names a job, which only a coordinator can open, or has no such file.
absl::StatusOr<Path> FindGivenWeights(const v1::JobSpec& job, const Path& folder);

}  // namespace regatta
