// Takes the place of worker/native/cuda/ in a trainer whose "GPU" is the CPU. Its tuned path has
// the fault that FAKE_GPU_FAULT names, if any.
#include "worker/native/training/gpu.h"

#include <csignal>
#include <cstdlib>
#include <stdexcept>

#include "absl/time/clock.h"
#include "worker/native/collectives/transport.h"
#include "worker/native/models/cpu_operators.h"

namespace regatta {
namespace {

bool HasFault(std::string_view name) {
  const char* fault = std::getenv("FAKE_GPU_FAULT");
  return fault != nullptr && fault == name;
}

// Whichever path has these operators is by far the slower one for the mlp.
class Dawdling final : public CpuOperators {
 public:
  at::Tensor DenseBlock(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                        double dropout) const override {
    absl::SleepFor(absl::Milliseconds(10));
    return CpuOperators::DenseBlock(x, weight, bias, dropout);
  }
};

// It does the work anew at each replay.
class Repetition final : public Recording {
 public:
  explicit Repetition(std::function<void(const Interlude&)> work) : work_(std::move(work)) {}

  void Replay() override {
    if (HasFault("crash")) std::raise(SIGSEGV);
    // As a graph would that reads a batch from where the first one lay.
    if (HasFault("wrong") && replays_++ > 0 && !interrupted_) return;
    work_([this](const Action& action) {
      interrupted_ = true;
      action();
    });
  }
  bool LeavesRoom() const override { return true; }

 private:
  std::function<void(const Interlude&)> work_;
  int replays_ = 0;
  bool interrupted_ = false;
};

class FakeGpu final : public Gpu {
 public:
  c10::Device Open(uint32_t /*index*/) const override {
    if (HasFault("unusable")) throw std::runtime_error("no kernel image is available");
    if (HasFault("full")) throw std::bad_alloc();
    return c10::kCPU;
  }

  uint64_t PeakMemory(uint32_t /*index*/) const override { return 0; }

  const Operators& operators(bool tuned) const override {
    if (tuned == HasFault("slow")) return dawdling_;
    return OwnCpuOperators();
  }

  std::unique_ptr<Recording> Record(
      std::function<void(const Recording::Interlude&)> work) const override {
    return std::make_unique<Repetition>(std::move(work));
  }

 private:
  Dawdling dawdling_;
};

}  // namespace

const Gpu& BuildsGpu() {
  static const FakeGpu kGpu;
  return kGpu;
}

std::unique_ptr<GpuTransport> ConnectWithNccl(const GroupOptions& /*options*/) {
  throw std::runtime_error("the stand-in has no NCCL");
}

}  // namespace regatta
