#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <atomic>
#include <deque>

#include "common/rpc/sockets.h"
#include "worker/native/collectives/rendezvous_store.h"
#include "worker/native/collectives/transport.h"

namespace regatta {
namespace {

void AbortNow(c10d::ProcessGroupNCCL& backend) {
  try {
    backend.abort();
  } catch (const c10::Error& error) {
    TORCH_WARN("NCCL did not let go of its group: ", error.what_without_backtrace());
  }
}

class NcclTransport final : public GpuTransport {
 public:
  explicit NcclTransport(c10::intrusive_ptr<c10d::ProcessGroupNCCL> backend)
      : backend_(std::move(backend)) {}
  // An orderly shutdown would wait for peers, which may be dead.
  ~NcclTransport() override { AbortNow(*backend_); }

  void AllReduce(at::Tensor values, Reduction reduction) override {
    const c10::cuda::CUDAGuard on(values.device());
    std::vector<at::Tensor> tensors = {values};
    c10d::AllreduceOptions options;
    if (reduction == Reduction::kMax) options.reduceOp = c10d::ReduceOp::MAX;
    Queue(Backend().allreduce(tensors, options));
  }

  void AllGather(at::Tensor whole) override {
    const c10::cuda::CUDAGuard on(whole.device());
    at::Tensor own = OwnPart(whole);
    Queue(Backend()._allgather_base(whole, own));
  }

  void ReduceScatter(at::Tensor whole) override {
    const c10::cuda::CUDAGuard on(whole.device());
    at::Tensor own = OwnPart(whole);
    Queue(Backend()._reduce_scatter_base(own, whole));
  }

  void Check() override {
    for (; !queued_.empty() && queued_.front()->isCompleted(); queued_.pop_front()) {
      if (const std::exception_ptr error = queued_.front()->exception())
        std::rethrow_exception(error);
    }
    TORCH_CHECK(!aborted_, "the NCCL group was abandoned");
  }

  void Abort() override {
    aborted_ = true;
    // While a communicator waits for its peers to join, it holds a lock that aborting needs. The
    // communicator has no kernel running then, so it can be left to time out.
    if (joined_) AbortNow(*backend_);
  }

 private:
  c10d::ProcessGroupNCCL& Backend() const {
    TORCH_CHECK(!aborted_, "the NCCL group was abandoned");
    return *backend_;
  }

  at::Tensor OwnPart(const at::Tensor& whole) const {
    return whole.chunk(backend_->getSize())[backend_->getRank()];
  }

  void Queue(c10::intrusive_ptr<c10d::Work> work) {
    joined_ = true;
    // This makes the current stream wait, and not the host.
    work->wait();
    queued_.push_back(std::move(work));
  }

  c10::intrusive_ptr<c10d::ProcessGroupNCCL> backend_;
  std::deque<c10::intrusive_ptr<c10d::Work>> queued_;
  std::atomic<bool> joined_ = false;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

std::unique_ptr<GpuTransport> ConnectWithNccl(const GroupOptions& options) {
  // Left to itself, NCCL listens on the first interface other than loopback.
  const std::string interface = "=" + InterfaceOf(options.host).value_or("lo");
  c10::utils::set_env("NCCL_SOCKET_IFNAME", interface.c_str(), /*overwrite=*/false);
  const auto settings = c10d::ProcessGroupNCCL::Options::create();
  settings->timeout = absl::ToChronoMilliseconds(options.timeout);
  // A blocking communicator would wait for ever for its peers to join.
  settings->config.blocking = 0;
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      "nccl", c10::make_intrusive<RendezvousStore>(options.rendezvous));
  return std::make_unique<NcclTransport>(
      c10::make_intrusive<c10d::ProcessGroupNCCL>(store, options.rank, options.size, settings));
}

}  // namespace regatta
