#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "worker/native/training/drain.h"
#include "worker/native/training/gpu.h"

namespace regatta {

// Computes a step's gradients by replaying a recording of its forward and backward passes, which
// spares the host the launch of each kernel. A recording serves one size of batch, and is made once
// that size has come a few times in a row.
//
// The model must queue the same kernels for any values, and must never wait for the GPU.
class Replayer {
 public:
  Replayer(const Gpu& gpu, const Model& model, at::Device device, at::ScalarType compute_type)
      : gpu_(gpu), model_(model), device_(device), compute_type_(compute_type) {}

  // Must be called for each step. Returns whether to call Run for that step.
  bool Wants(size_t samples, bool with_sink);
  // Like Learner::ComputeGradients, for micro-batches on the host. The next call overwrites the
  // result. Returns nothing, and has no effect, if there is no memory to record in.
  std::optional<at::Tensor> Run(const std::vector<Batch>& micro_batches, const GradientSink& sink);
  // Call this before any other step or evaluation. It gives up the recording, and with it the
  // parameters' gradients, if that work might not fit beside the recording.
  void MakeRoom();
  bool has_recording() const { return recording_ != nullptr; }

 private:
  struct Shape {
    size_t samples = 0;
    bool with_sink = false;
    bool operator==(const Shape&) const = default;
  };
  struct Gradient {
    size_t parameter;
    at::Tensor value;
  };
  class Pausing;

  void Forget();
  void Compute(const Recording::Interlude& interlude);

  const Gpu& gpu_;
  const Model& model_;
  const at::Device device_;
  const at::ScalarType compute_type_;

  Shape latest_;
  // How many steps in a row have had the latest shape, and how many must pass before one is
  // recorded.
  uint64_t streak_ = 0;
  uint64_t patience_ = 2;
  bool given_up_ = false;

  Shape recorded_;
  // What the recording reads and writes.
  std::vector<Batch> inputs_;
  at::Tensor loss_;
  // The gradients that no interlude has handed over.
  std::vector<Gradient> gradients_;
  // The sink of the replay in hand.
  const GradientSink* sink_ = nullptr;
  std::unique_ptr<Recording> recording_;
};

}  // namespace regatta
