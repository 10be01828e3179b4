// Takes the place of worker/cuda/ in a build without CUDA.
#include <stdexcept>

#include "worker/collectives/transport.h"
#include "worker/training/gpu.h"

namespace regatta {

const Gpu& BuildsGpu() { throw std::runtime_error("this build has no CUDA"); }

std::unique_ptr<GpuTransport> ConnectWithNccl(const GroupOptions& /*options*/) {
  throw std::runtime_error("this build has no NCCL");
}

}  // namespace regatta
