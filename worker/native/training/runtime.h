// LibTorch's part in the life of a process that trains.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// Sets this process up for training on `threads` threads.
void PrepareRuntime(int threads);

// Returns what `work` returns, or Internal for an exception. After an exception the device's state
// cannot be trusted, and the process should end.
absl::Status Catching(const std::function<absl::Status()>& work);
// The status that Catching returns when memory ran out, and a test for that status.
absl::Status OutOfMemory(std::string_view detail);
bool IsOutOfMemory(const absl::Status& caught);

// The most memory that this process has held so far: its resident memory, or on a GPU its tensors
// there.
uint64_t PeakMemory(const v1::Device& device);

}  // namespace regatta
