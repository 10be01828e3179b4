// LibTorch's part in the life of a process that trains.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// Sets this process up for training on `threads` threads.
void PrepareRuntime(int threads);

// Gives what `work` gives, or for an exception Internal. After that the device's state cannot be
// trusted, and the process should end.
absl::Status Catching(const std::function<absl::Status()>& work);
// What it gives where memory ran out, and whether a status is that.
absl::Status OutOfMemory(std::string_view detail);
bool IsOutOfMemory(const absl::Status& caught);

// The most that this process has held so far: resident memory, or on a GPU its tensors there.
uint64_t PeakMemory(const v1::Device& device);

}  // namespace regatta
