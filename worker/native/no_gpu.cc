// Takes the place of worker/native/cuda/ in a build without CUDA.
#include <stdexcept>

#include "worker/native/collectives/transport.h"
#include "worker/native/training/gpu.h"

namespace regatta {

const Gpu& BuildsGpu() { throw std::runtime_error("this build has no CUDA"); }

std::unique_ptr<GpuTransport> ConnectWithNccl(const GroupOptions& /*options*/) {
  throw std::runtime_error("this build has no NCCL");
}

}  // namespace regatta
