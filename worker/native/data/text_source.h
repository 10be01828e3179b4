#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Tokenises the job's `data.text` with the tokenizer in `context.pretrained`, into memory: two
// bytes a token, or four for a vocabulary above 65536.
absl::StatusOr<Dataset> LoadText(const v1::JobSpec& spec, const DataContext& context);

}  // namespace regatta
