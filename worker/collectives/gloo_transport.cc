// The one file that includes c10d, which is slow to compile.
#include <stdexcept>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "worker/collectives/transport.h"
#include "worker/mesh/lighthouse_link.h"

namespace regatta {
namespace {

void ThrowUnless(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

// What Gloo needs of a store. Unlike TCPStore's, its waits end as soon as the group is abandoned.
class LighthouseStore final : public c10d::Store {
 public:
  explicit LighthouseStore(std::shared_ptr<Rendezvous> rendezvous)
      : rendezvous_(std::move(rendezvous)) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<LighthouseStore>(rendezvous_);
  }
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    ThrowUnless(rendezvous_->Set(key, {value.begin(), value.end()}));
  }
  std::vector<uint8_t> get(const std::string& key) override {
    const absl::StatusOr<std::string> value = rendezvous_->Get(key);
    ThrowUnless(value.status());
    return {value->begin(), value->end()};
  }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

  int64_t add(const std::string& /*key*/, int64_t /*value*/) override { Refuse(); }
  bool deleteKey(const std::string& /*key*/) override { Refuse(); }
  bool check(const std::vector<std::string>& /*keys*/) override { Refuse(); }
  int64_t getNumKeys() override { Refuse(); }

 private:
  [[noreturn]] static void Refuse() {
    throw std::logic_error("the lighthouse's store can only set and get");
  }

  std::shared_ptr<Rendezvous> rendezvous_;
};

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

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
  void AllGather(at::Tensor received, at::Tensor own) override {
    backend_->_allgather_base(received, own)->wait();
  }
  void Send(at::Tensor values, int rank) override {
    std::vector<at::Tensor> tensors = {values};
    backend_->send(tensors, rank, /*tag=*/0)->wait();
  }
  void Receive(at::Tensor values, int rank) override {
    std::vector<at::Tensor> tensors = {values};
    backend_->recv(tensors, rank, /*tag=*/0)->wait();
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<Transport> ConnectWithGloo(const GroupOptions& options) {
  const auto settings =
      c10d::ProcessGroupGloo::Options::create(absl::ToChronoMilliseconds(options.timeout));
  settings->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(options.host)};
  settings->threads = 1;
  return std::make_unique<GlooTransport>(c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::make_intrusive<LighthouseStore>(options.rendezvous), options.rank, options.size,
      settings));
}

}  // namespace regatta
