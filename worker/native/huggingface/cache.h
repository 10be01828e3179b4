// Models from Hugging Face, in the cache that huggingface_hub keeps.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

enum class Wanted { kTokenizer, kEverything };

// Returns the folder of one commit, with config.json, the tokenizer's files if the repository has
// any, and for kEverything the safetensors weights. `revision` is a branch, a tag or a commit;
// empty means "main". If the hub cannot be asked, the cache's last copy serves. `tick` is called
// often.
//
// Given the folder `public_list`, this sends no token, and takes from the cache only repositories
// that the hub gives to anybody. That folder remembers which those are, for when the hub cannot be
// asked.
//
// Unavailable may go away by itself. InvalidArgument: a malformed name. FailedPrecondition: the
// model is missing, gated, without safetensors, or not cached while offline.
absl::StatusOr<Path> FetchFromHub(const std::string& repository, const std::string& revision,
                                  Wanted wanted, const std::function<void()>& tick,
                                  const Path& public_list = {});

}  // namespace regatta
