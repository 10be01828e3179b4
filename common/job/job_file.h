#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// Sees the job as it was given, before it has its defaults, and may change or refuse it.
using AdjustJob = std::function<absl::Status(v1::JobSpec&)>;

// The job in a file's bytes, after the `overrides` ("path.to.field=value"), with its defaults
// resolved. Every failure is InvalidArgument, and names the place.
absl::StatusOr<v1::JobSpec> ParseJob(std::string_view bytes,
                                     const std::vector<std::string>& overrides = {},
                                     const AdjustJob& adjust = nullptr);

// The same from a file of at most 1 MiB.
absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& path, const std::vector<std::string>& overrides,
                                        const AdjustJob& adjust = nullptr);

}  // namespace regatta
