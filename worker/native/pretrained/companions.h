#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/results/attachments.h"

namespace regatta {

// The files that a fine-tune takes over from the checkpoint in `folder`: the tokenizer, the chat
// template, the generation config, and config.json with the changes that `model` makes. `model` is
// the job's model with the checkpoint's fields, or empty for no changes.
absl::StatusOr<Attachments> ReadCompanions(const Path& folder, const v1::Model& model);

}  // namespace regatta
