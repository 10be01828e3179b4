#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/results/attachments.h"

namespace regatta {

// What a fine-tune of the checkpoint in `folder` takes over from it: its tokenizer, its chat
// template, its generation config, and its config.json with the changes that `model` makes. That
// is the job's model with the checkpoint's fields, or empty for no changes.
absl::StatusOr<Attachments> ReadCompanions(const Path& folder, const v1::Model& model);

}  // namespace regatta
