#include "worker/collectives/links.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <set>
#include <stdexcept>

namespace regatta {
namespace {

constexpr int64_t kUuidBytes = 64;

// NCCL refuses two ranks on one GPU.
bool EachHasItsOwnGpu(const GroupOptions& options, Transport& host) {
  const at::Tensor table = at::zeros({options.size * kUuidBytes}, at::kByte);
  const auto entry = [&](int rank) {
    return static_cast<char*>(table.data_ptr()) + rank * kUuidBytes;
  };
  options.gpu.copy(entry(options.rank), kUuidBytes);
  host.AllGather(table);
  std::set<std::string_view> seen;
  for (int rank = 0; rank < options.size; ++rank) {
    if (*entry(rank) == 0 || !seen.emplace(entry(rank), kUuidBytes).second) return false;
  }
  return true;
}

}  // namespace

Links::Links(const GroupOptions& options) : host_(ConnectWithGloo(options)) {
  if (EachHasItsOwnGpu(options, *host_)) {
    if constexpr (REGATTA_CUDA != 0) gpu_ = ConnectWithNccl(options);
  }
  if (options.needs_nccl && gpu_ == nullptr) {
    throw std::runtime_error("NCCL needs a GPU for each rank. Start fewer ranks, or use gloo");
  }
}

void Links::Run(const at::Tensor& values,
                const std::function<void(Collectives&, const at::Tensor&)>& collective) {
  if (values.is_cpu()) {
    collective(*host_, values);
    return;
  }
  const c10::Device device = values.device();
  if (!stream_)
    stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  const c10::StreamGuard beside_training(*stream_);
  if (gpu_ != nullptr) {
    collective(*gpu_, values);
  } else {
    const at::Tensor staged =
        at::empty(values.sizes(), values.options().device(at::kCPU).pinned_memory(true));
    collective(*host_, staged.copy_(values));
    values.copy_(staged);
  }
}

}  // namespace regatta
