#include <ATen/ops/empty.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <atomic>
#include <thread>

#include "worker/native/collectives/rendezvous_store.h"
#include "worker/native/collectives/transport.h"

namespace regatta {
namespace {

// This tag marks the parts that AllGather and ReduceScatter pass between ranks.
constexpr int kPartTag = 1;
// Nothing is ever sent with these tags, so a receive on one ends only with an error.
constexpr int kWatchTag = 2;
constexpr int kAbortTag = 3;
// The watch must never time out, because a wait that times out closes every connection.
constexpr std::chrono::hours kWatchTime(24 * 365 * 10);

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}
  ~GlooTransport() override {
    if (watch_ != nullptr) watch_->abort();
  }

  void AllReduce(at::Tensor values, Reduction reduction) override {
    std::vector<at::Tensor> tensors = {values};
    c10d::AllreduceOptions options;
    if (reduction == Reduction::kMax) options.reduceOp = c10d::ReduceOp::MAX;
    backend_->allreduce(tensors, options)->wait();
  }
  void AllToAll(at::Tensor received, at::Tensor parts) override {
    std::vector<int64_t> equal;
    backend_->alltoall_base(received, parts, equal, equal)->wait();
  }
  // AllGather and ReduceScatter are our own, because Gloo's versions copy the whole tensor, and its
  // reduce-scatter is an all-reduce.
  void AllGather(at::Tensor whole) override {
    const std::vector<at::Tensor> parts = whole.chunk(size_);
    for (int turn = 1; turn < size_; ++turn) Pass(turn, parts[rank_], parts[Behind(turn)]);
  }
  void ReduceScatter(at::Tensor whole) override {
    const std::vector<at::Tensor> parts = whole.chunk(size_);
    const at::Tensor received = parts[rank_].new_empty(parts[rank_].sizes());
    for (int turn = 1; turn < size_; ++turn) {
      Pass(turn, parts[Ahead(turn)], received);
      parts[rank_].add_(received);
    }
  }
  void Broadcast(at::Tensor values) override {
    std::vector<at::Tensor> tensors = {values};
    backend_->broadcast(tensors)->wait();
  }
  bool LostPeer() override {
    if (watch_ == nullptr) {
      std::vector<at::Tensor> never = {at::empty({1})};
      watch_ = backend_->recv(never, Behind(1), kWatchTag);
      watcher_ = std::jthread([this] {
        try {
          watch_->wait(kWatchTime);
        } catch (const std::exception&) {
          lost_peer_ = true;
        }
      });
    }
    return lost_peer_;
  }
  // Gloo has no call that closes its connections, but closes them all when any wait times out.
  void Abort() override {
    // Every peer is tried, because for one whose connection is closed already, Gloo throws before
    // it waits.
    for (int turn = 1; turn < size_; ++turn) {
      try {
        std::vector<at::Tensor> never = {at::empty({1})};
        backend_->recv(never, Behind(turn), kAbortTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        lost_peer_ = true;
      }
    }
  }

 private:
  int Ahead(int turn) const { return (rank_ + turn) % size_; }
  int Behind(int turn) const { return Ahead(size_ - turn); }

  void Pass(int turn, const at::Tensor& sent, const at::Tensor& received) {
    std::vector<at::Tensor> outgoing = {sent};
    std::vector<at::Tensor> incoming = {received};
    const auto arrival = backend_->recv(incoming, Behind(turn), kPartTag);
    backend_->send(outgoing, Ahead(turn), kPartTag)->wait();
    arrival->wait();
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  int rank_ = backend_->getRank();
  int size_ = backend_->getSize();
  c10::intrusive_ptr<c10d::Work> watch_;
  std::atomic<bool> lost_peer_ = false;
  std::jthread watcher_;
};

}  // namespace

std::unique_ptr<Transport> ConnectWithGloo(const GroupOptions& options) {
  const auto settings =
      c10d::ProcessGroupGloo::Options::create(absl::ToChronoMilliseconds(options.timeout));
  settings->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(options.host)};
  settings->threads = 1;
  return std::make_unique<GlooTransport>(c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::make_intrusive<RendezvousStore>(options.rendezvous), options.rank, options.size,
      settings));
}

}  // namespace regatta
