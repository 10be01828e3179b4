// What a worker keeps in its folder for one `personalized` job.
#pragma once

#include <optional>
#include <vector>

#include "common/base/file.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// In place of the whole model, for a client that missed the last evaluation: its private tensors
// and its optimiser's state.
inline constexpr const char* kPrivateTensorsFile = "private.safetensors";

// A private state's file is named after its digest and its round.
Path PrivateStateName(uint32_t name, uint64_t round);
// With what a crash has left half written.
std::vector<Path> PrivateStatesIn(const Path& folder);
bool IsPrivateState(const Path& file, uint32_t name);

// Moves the whole model of the private state `name` from `staging` into the folder. If the model
// before it was of the state `best`, that goes to best/.
absl::Status ReplaceOwnModel(const Path& staging, const Path& folder, uint32_t name,
                             std::optional<uint32_t> best);

// Leaves only the `kept_states`, the last model and the best one, and never removes the only copy
// of the last private tensors unless `release` is for everything. Repeating it changes nothing.
void ApplyRelease(const Path& folder, const v1::JobRelease& release);

// Gives `to` what a release has left in `folder`, without taking it from there.
absl::Status CopyOwnModels(const Path& folder, const Path& to);

}  // namespace regatta
