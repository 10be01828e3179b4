#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Maps the job's token files, or its shard's in a folder of them, into memory, after reading them
// through once to check every id.
absl::StatusOr<Dataset> LoadTokens(const v1::JobSpec& spec, const DataContext& context);

// Cuts `text` into sequences.
Samples AllSequences(const v1::JobSpec& spec, const Text& text);
// The same, as the training samples of data that has no others yet.
Dataset AsTrainingText(const v1::JobSpec& spec, const Text& text);

}  // namespace regatta
