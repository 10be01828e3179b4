#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/json/document.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// Reads one of a model's JSON files. An error names the file.
absl::StatusOr<Json> ReadSettingsFile(const Path& path);

// The job's model, with the fields that `folder`/config.json gives. InvalidArgument if that is of
// another family, or asks for something that our model does not compute.
absl::StatusOr<v1::Model> ReadArchitecture(const v1::JobSpec& spec, const Path& folder);

}  // namespace regatta
