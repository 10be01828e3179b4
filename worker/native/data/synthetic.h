#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Unit normal noise around one random centre per class, so that there is something to learn. Local
// shards share the centres and differ in their samples. A language model gets a chain of tokens.
absl::StatusOr<Dataset> LoadSynthetic(const v1::JobSpec& spec, const DataContext& context);

}  // namespace regatta
