#pragma once

#include "worker/data/dataset.h"

namespace regatta {

// Maps the job's token files, or its shard's in a folder of them, into memory, after reading them
// through once to check every id.
absl::StatusOr<Dataset> LoadTokens(const v1::JobSpec& spec, const DataContext& context);

// Cuts `text` into sequences, and holds some of them out. It must have at least one.
Dataset SplitText(const v1::JobSpec& spec, const Text& text);
// The same with none held out.
Samples AllSequences(const v1::JobSpec& spec, const Text& text);

}  // namespace regatta
