#pragma once

#include "worker/native/training/gpu.h"

namespace regatta {

// Implements Gpu::Record with CUDA graphs, on this thread's GPU.
std::unique_ptr<Recording> RecordGraphs(
    const std::function<void(const Recording::Interlude&)>& work);

}  // namespace regatta
