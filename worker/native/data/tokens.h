#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Maps the job's token files, or its shard's in a folder of them, into memory, after reading them
// through once to check every id.
absl::StatusOr<Dataset> LoadTokens(const v1::JobSpec& spec, const DataContext& context);

// Cuts `text` into sequences.
Samples AllSequences(const v1::JobSpec& spec, const Text& text);
// Like AllSequences, but returns a data set that has only those training samples so far.
Dataset AsTrainingText(const v1::JobSpec& spec, const Text& text);

}  // namespace regatta
