#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "worker/collectives/rendezvous_store.h"
#include "worker/collectives/transport.h"

namespace regatta {
namespace {

constexpr std::chrono::microseconds kPoll(20);

class NcclTransport final : public GpuTransport {
 public:
  NcclTransport(c10::intrusive_ptr<c10d::ProcessGroupNCCL> backend, absl::Duration timeout)
      : backend_(std::move(backend)), timeout_(absl::ToChronoMilliseconds(timeout)) {}
  // An orderly shutdown would wait for peers, which may be dead.
  ~NcclTransport() override { Abort(); }

  void AllReduce(at::Tensor values, Reduction reduction) override {
    const c10::cuda::CUDAGuard on(values.device());
    std::vector<at::Tensor> tensors = {values};
    c10d::AllreduceOptions options;
    if (reduction == Reduction::kMax) options.reduceOp = c10d::ReduceOp::MAX;
    Finish(*Backend().allreduce(tensors, options));
  }

  void AllGather(at::Tensor whole) override {
    const c10::cuda::CUDAGuard on(whole.device());
    at::Tensor own = OwnPart(whole);
    Finish(*Backend()._allgather_base(whole, own));
  }

  void ReduceScatter(at::Tensor whole) override {
    const c10::cuda::CUDAGuard on(whole.device());
    at::Tensor own = OwnPart(whole);
    Finish(*Backend()._reduce_scatter_base(own, whole));
  }

  void Abort() override {
    if (aborted_.exchange(true)) return;
    try {
      backend_->abort();
    } catch (const c10::Error& error) {
      TORCH_WARN("NCCL did not let go of its group: ", error.what_without_backtrace());
    }
  }

 private:
  c10d::ProcessGroupNCCL& Backend() const {
    TORCH_CHECK(!aborted_, "the NCCL group was abandoned");
    return *backend_;
  }

  at::Tensor OwnPart(const at::Tensor& whole) const {
    return whole.chunk(backend_->getSize())[backend_->getRank()];
  }

  // Work::wait alone would return at once, and hold up the stream that training goes on in.
  void Finish(c10d::Work& work) const {
    const auto give_up = std::chrono::steady_clock::now() + timeout_;
    while (!work.isCompleted()) {
      TORCH_CHECK(!aborted_, "the NCCL group was abandoned");
      TORCH_CHECK(std::chrono::steady_clock::now() < give_up, "NCCL timed out waiting for a peer");
      std::this_thread::sleep_for(kPoll);
    }
    if (const std::exception_ptr error = work.exception()) std::rethrow_exception(error);
    // Aborting ends a kernel too, with the tensor half done.
    TORCH_CHECK(!aborted_, "the NCCL group was abandoned");
    work.wait();
  }

  c10::intrusive_ptr<c10d::ProcessGroupNCCL> backend_;
  std::chrono::milliseconds timeout_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

std::unique_ptr<GpuTransport> ConnectWithNccl(const GroupOptions& options) {
  const auto settings = c10d::ProcessGroupNCCL::Options::create();
  settings->timeout = absl::ToChronoMilliseconds(options.timeout);
  // Only a communicator that does not block can be aborted while it waits for its peers to join.
  settings->config.blocking = 0;
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      "nccl", c10::make_intrusive<RendezvousStore>(options.rendezvous));
  return std::make_unique<NcclTransport>(
      c10::make_intrusive<c10d::ProcessGroupNCCL>(store, options.rank, options.size, settings),
      options.timeout);
}

}  // namespace regatta
