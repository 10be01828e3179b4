// How much freed memory a process keeps. What it gives back must be faulted in again, which costs
// more than copying it.
#pragma once

#include <malloc.h>

namespace regatta {

// Enough for the chunks of tensor streams.
inline void TuneHeapForServing() {
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 8 << 20);
}

// Smaller tensors, and the math libraries' own buffers, also stay from step to step.
inline void TuneHeapForTraining() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

}  // namespace regatta
