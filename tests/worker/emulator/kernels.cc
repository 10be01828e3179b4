// The GPU's kernels, compiled for a CPU. Each CUDA thread is a coroutine with a stack of its own.
#include "tests/worker/emulator/cuda.h"
// The kernels come after the names that they use.
#include <ucontext.h>

#include <array>
#include <stdexcept>
#include <vector>

#include "worker/kernels/channel_norm.cu"
#include "worker/kernels/cross_entropy.cu"
#include "worker/kernels/elementwise.cu"
#include "worker/kernels/pooling.cu"
#include "worker/kernels/row_norm.cu"
#include "worker/kernels/row_sums.cu"

namespace regatta::kernels {
namespace {

constexpr unsigned kMostThreads = 1024;

struct Coroutine {
  ucontext_t context{};
  std::array<char, 1 << 15> stack{};
  bool ended = false;
};

std::vector<Coroutine> coroutines(kMostThreads);
ucontext_t scheduler;
const std::function<void()>* running = nullptr;

void RunThread() {
  (*running)();
  coroutines[threadIdx.x].ended = true;
}

void RunBlock() {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Coroutine& thread = coroutines[i];
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, RunThread, 0);
    thread.ended = false;
  }
  for (unsigned ended = 0; ended == 0;) {
    // Odd blocks go backwards, so that a missing barrier shows whichever thread writes first.
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = blockIdx.x % 2 == 0 ? i : blockDim.x - 1 - i;
      swapcontext(&scheduler, &coroutines[threadIdx.x].context);
      ended += coroutines[threadIdx.x].ended ? 1 : 0;
    }
    if (ended != 0 && ended != blockDim.x) throw std::logic_error("some threads missed a barrier");
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.
void __syncthreads() { swapcontext(&coroutines[threadIdx.x].context, &scheduler); }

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
