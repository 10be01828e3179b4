// What a worker keeps in its folder for one `personalized` job.
#pragma once

#include <optional>
#include <vector>

#include "common/base/file.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// The file that a client that missed the last evaluation gets in place of its whole model. It has
// the client's private tensors and its optimiser's state.
inline constexpr const char* kPrivateTensorsFile = "private.safetensors";

// A private state's file is named after its digest and its round.
Path PrivateStateName(uint32_t name, uint64_t round);
// The files of the private states in `folder`, including any that a crash has left half written.
std::vector<Path> PrivateStatesIn(const Path& folder);
bool IsPrivateState(const Path& file, uint32_t name);

// Moves the whole model that was made from the private state `name` from `staging` into `folder`.
// If the model that was there came from the state `best`, that model moves to best/.
absl::Status ReplaceOwnModel(const Path& staging, const Path& folder, uint32_t name,
                             std::optional<uint32_t> best);

// Leaves only the `kept_states`, the last model and the best one, and never removes the only copy
// of the last private tensors unless `release` is for everything. Repeating it changes nothing.
void ApplyRelease(const Path& folder, const v1::JobRelease& release);

// Copies to `to` what a release has left in `folder`.
absl::Status CopyOwnModels(const Path& folder, const Path& to);

}  // namespace regatta
