// The GPU's kernels, compiled for a CPU. Each CUDA thread is a coroutine with a stack of its own.
#include "tests/worker/emulator/cuda.h"
// The kernels come after the names that they use.
#include <ucontext.h>

#include <array>
#include <stdexcept>

#include "worker/native/cuda/kernels/channel_norm.cu"
#include "worker/native/cuda/kernels/cross_entropy.cu"
#include "worker/native/cuda/kernels/elementwise.cu"
#include "worker/native/cuda/kernels/pooling.cu"
#include "worker/native/cuda/kernels/row_norm.cu"
#include "worker/native/cuda/kernels/row_sums.cu"

namespace regatta::kernels {
namespace {

constexpr unsigned kMostThreads = 1024;

// What __builtin_setjmp saves. Unlike swapcontext, it makes no system call.
using Place = std::array<void*, 5>;

struct Coroutine {
  ucontext_t start{};
  Place place{};
  // Not a power of two, or the stacks' tops would compete for the same lines of the cache.
  std::array<char, 33000> stack{};
  bool ended = false;
};

std::array<Coroutine, kMostThreads> coroutines;
Place scheduler;
const std::function<void()>* running = nullptr;

[[gnu::noinline, noreturn]] void JumpTo(Place& place) { __builtin_longjmp(place.data(), 1); }

void SaveAndJump(Place& from, Place& to) {
  if (__builtin_setjmp(from.data()) == 0) JumpTo(to);
}

// Through a pointer, so that the compiler cannot believe that the call changes nothing.
void Switch(Place& from, Place& to) {
  static volatile auto opaque = &SaveAndJump;
  opaque(from, to);
}

// A coroutine runs its thread of one block after another, for as long as the process lives.
void RunThreads() {
  Coroutine& own = coroutines[threadIdx.x];
  while (true) {
    own.ended = true;
    Switch(own.place, scheduler);
    own.ended = false;
    (*running)();
  }
}

[[gnu::noinline]] void Start(Coroutine& thread) {
  getcontext(&thread.start);
  thread.start.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  makecontext(&thread.start, RunThreads, 0);
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&thread.start);
}

void RunBlock() {
  for (unsigned ended = 0; ended == 0;) {
    // Odd blocks go backwards, so that a missing barrier shows whichever thread writes first.
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = blockIdx.x % 2 == 0 ? i : blockDim.x - 1 - i;
      Coroutine& thread = coroutines[threadIdx.x];
      if (thread.start.uc_stack.ss_sp == nullptr) Start(thread);
      Switch(scheduler, thread.place);
      ended += thread.ended ? 1 : 0;
    }
    if (ended != 0 && ended != blockDim.x) throw std::logic_error("some threads missed a barrier");
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.
void __syncthreads() { Switch(coroutines[threadIdx.x].place, scheduler); }

float __shfl_xor_sync(unsigned /*lanes*/, float value, int mask) {
  static std::array<float, kMostThreads> offered;
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ mask];
  __syncthreads();
  return value;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

void RunGrid(dim3 blocks, unsigned threads, const std::function<void()>& kernel) {
  if (blocks.x == 0 || blocks.y == 0 || blocks.y > 65535 || threads == 0 || threads > kMostThreads)
    throw std::invalid_argument("CUDA would refuse this launch");
  gridDim = blocks;
  blockDim = threads;
  running = &kernel;
  for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) RunBlock();
  }
}

}  // namespace regatta::kernels
