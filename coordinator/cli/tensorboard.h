#pragma once

#include "absl/status/status.h"
#include "common/base/file.h"

namespace regatta {

// Writes a results folder's metrics.jsonl again beside it, as a TensorBoard event file.
absl::Status WriteTensorBoard(const Path& results);

}  // namespace regatta
