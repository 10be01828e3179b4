#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "worker/native/cuda/fused/fused_operators.h"
#include "worker/native/cuda/graphs.h"
#include "worker/native/cuda/kernels/kernels.h"

namespace regatta {
namespace {

class CudaGpu final : public Gpu {
 public:
  c10::Device Open(uint32_t index) const override {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    c10::cuda::set_device(device.index());
    return device;
  }

  uint64_t PeakMemory(uint32_t index) const override {
    const c10::DeviceIndex device = Open(index).index();
    at::globalContext().lazyInitDevice(at::kCUDA);
    return c10::cuda::CUDACachingAllocator::getDeviceStats(device).allocated_bytes[0].peak;
  }

  const Operators& operators(bool tuned) const override { return tuned ? fused_ : AtenOperators(); }

  std::unique_ptr<Recording> Record(
      std::function<void(const Recording::Interlude&)> work) const override {
    return RecordGraphs(work);
  }

 private:
  FusedOperators fused_;
};

}  // namespace

const Gpu& BuildsGpu() {
  static const CudaGpu kGpu;
  return kGpu;
}

void* kernels::CurrentStream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void kernels::FailLaunch(const char* cause) {
  TORCH_CHECK(false, "a fused kernel could not be launched: ", cause);
}

}  // namespace regatta
