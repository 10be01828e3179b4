// All that training asks of CUDA itself. worker/native/cuda/ implements it, and the tests have a
// stand-in.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "worker/native/models/operators.h"

namespace regatta {

// A GPU's work as CUDA graphs: a launch repeats all of a graph's kernels, on the same memory.
class Recording {
 public:
  using Action = std::function<void()>;
  // Is given what the host must do at this point of each replay. It ends one graph and begins the
  // next, so there must be a kernel between any two calls.
  using Interlude = std::function<void(Action)>;

  virtual ~Recording() = default;

  // Queues the work. Random numbers follow the generator's present seed. The host gets no more than
  // a few replays ahead of the GPU, since each batch in the queue holds pinned memory.
  virtual void Replay() = 0;
  // Whether the GPU has room for the same work beside the recording, which keeps its memory to
  // itself.
  virtual bool LeavesRoom() const = 0;
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  // Makes that GPU this thread's, so that nothing is allocated on another one.
  virtual c10::Device Open(uint32_t index) const = 0;
  // The most memory that this process's tensors have taken on that GPU.
  virtual uint64_t PeakMemory(uint32_t index) const = 0;
  virtual const Operators& operators(bool tuned) const = 0;
  // Records `work`, without running it on the GPU. `work` must have run before with the same
  // shapes, and must not wait for the GPU. Null if the GPU's memory does not suffice.
  virtual std::unique_ptr<Recording> Record(
      std::function<void(const Recording::Interlude&)> work) const = 0;
};

// This build's implementation of Gpu. Throws in a build without CUDA.
const Gpu& BuildsGpu();

}  // namespace regatta
