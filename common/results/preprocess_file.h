#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

// The text of a preprocess.json. InvalidArgument, naming the file, if it cannot be understood.
absl::StatusOr<std::string> ReadPreprocessFile(const Path& path);
// The text of the preprocess.json in the results that `weights` belong to. Empty if they belong to
// no results.
absl::StatusOr<std::string> PreprocessBeside(const Path& weights);

}  // namespace regatta
