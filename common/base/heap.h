// Sets how much freed memory a process keeps. Memory that is given back to the system must be
// faulted in again, which costs more than copying it.
#pragma once

#include <malloc.h>

namespace regatta {

// Keeps enough for the chunks of tensor streams.
inline void TuneHeapForServing() {
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 8 << 20);
}

// Keeps smaller tensors, and the math libraries' own buffers, from step to step as well.
inline void TuneHeapForTraining() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

}  // namespace regatta
