#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

// The text of a preprocess.json. InvalidArgument, naming the file, if it cannot be understood.
absl::StatusOr<std::string> ReadPreprocessFile(const Path& path);
// That of the results which `weights` are the model of. Empty if they are of none.
absl::StatusOr<std::string> PreprocessBeside(const Path& weights);

}  // namespace regatta
