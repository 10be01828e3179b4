#include "worker/native/collectives/links.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/env.h>

#include <set>
#include <stdexcept>

#include "common/base/sha256.h"

namespace regatta {
namespace {

constexpr int64_t kNameBytes = 64;
// A peer that has done its part may leave a moment before this rank's collective ends.
constexpr absl::Duration kPeerGrace = absl::Seconds(1);

// A name for the GPU as NCCL sees it. Empty for a CPU or a MIG slice, which NCCL cannot use. NCCL
// takes ranks with different NCCL_HOSTIDs to be on different machines, even on one GPU.
std::string NameForNccl(const std::string& uuid) {
  if (!uuid.starts_with("GPU-")) return "";
  return Sha256Hex(uuid + c10::utils::get_env("NCCL_HOSTID").value_or(""));
}

// NCCL refuses two ranks on one GPU.
bool EachHasItsOwnGpu(const GroupOptions& options, Transport& host) {
  const at::Tensor table = at::zeros({options.size * kNameBytes}, at::kByte);
  const auto entry = [&](int rank) {
    return static_cast<char*>(table.data_ptr()) + rank * kNameBytes;
  };
  NameForNccl(options.gpu).copy(entry(options.rank), kNameBytes);
  host.AllGather(table);
  std::set<std::string_view> seen;
  for (int rank = 0; rank < options.size; ++rank) {
    if (*entry(rank) == 0 || !seen.emplace(entry(rank), kNameBytes).second) return false;
  }
  return true;
}

}  // namespace

Links::Links(const GroupOptions& options)
    : timeout_(options.timeout), host_(ConnectWithGloo(options)) {
  if (EachHasItsOwnGpu(options, *host_)) gpu_ = ConnectWithNccl(options);
  if (options.needs_nccl && gpu_ == nullptr) {
    throw std::runtime_error(
        "NCCL needs a whole GPU for each rank, and not a MIG slice. Start fewer ranks, or use "
        "gloo");
  }
}

void Links::Run(const at::Tensor& values,
                const std::function<void(Collectives&, const at::Tensor&)>& collective) {
  if (values.is_cpu()) {
    collective(*host_, values);
  } else if (gpu_ != nullptr) {
    collective(*gpu_, values);
  } else {
    const at::Tensor staged =
        at::empty(values.sizes(), values.options().device(at::kCPU).pinned_memory(true));
    collective(*host_, staged.copy_(values));
    values.copy_(staged, /*non_blocking=*/true);
  }
}

void Links::Check(absl::Duration waited) {
  if (gpu_ == nullptr) return;
  gpu_->Check();
  // Within one machine NCCL never notices a dead rank, but Gloo's connection to it closes. The rank
  // after it then fails and closes its own, and so on round the group.
  if (host_->LostPeer() && waited > kPeerGrace)
    throw std::runtime_error("a peer's connection closed during an NCCL collective");
  if (waited > timeout_) throw std::runtime_error("NCCL timed out waiting for a peer");
}

}  // namespace regatta
