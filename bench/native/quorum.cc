#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/client_callback.h>

#include <latch>

#include <grpc/event_engine/event_engine.h>
#include "absl/log/absl_check.h"
#include "absl/strings/str_format.h"
#include "bench/native/loads.h"
#include "common/base/time.h"
#include "common/rpc/client.h"
#include "regatta/v1/lighthouse.grpc.pb.h"
#include "regatta/v1/mesh.pb.h"
#include "torchft/lighthouse.grpc.pb.h"

namespace regatta {
namespace {

constexpr uint32_t kWarmUpSteps = 2;

std::string NameOf(uint32_t replica) { return absl::StrFormat("replica-%05d", replica); }
std::string AddressOf(uint32_t replica) {
  return absl::StrFormat("10.0.%d.%d:40000", replica / 256, replica % 256);
}

grpc::ByteBuffer Packed(const google::protobuf::Message& message) {
  grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

template <typename Action>
void InASecond(Action action) {
  static const auto kEngine = grpc_event_engine::experimental::GetDefaultEventEngine();
  kEngine->RunAfter(std::chrono::seconds(1), action);
}

// Notes when every replica has been through the warm-up, and through the last step.
class Stopwatch {
 public:
  Stopwatch(uint32_t replicas, uint32_t steps) : steps_(steps), warm_(replicas), done_(replicas) {}

  // Whether the replica should take another step.
  bool Passed(uint32_t step) {
    if (step == kWarmUpSteps) warm_.count_down();
    if (step == kWarmUpSteps + steps_) done_.count_down();
    return step < kWarmUpSteps + steps_;
  }

  absl::Duration Await() {
    warm_.wait();
    const absl::Time start = MonotonicNow();
    done_.wait();
    return (MonotonicNow() - start) / steps_;
  }

 private:
  uint32_t steps_;
  std::latch warm_;
  std::latch done_;
};

// Of a ReplicateResponse: `attempt.number`, which comes first if it is there.
uint64_t AttemptIn(const grpc::ByteBuffer& response) {
  std::vector<grpc::Slice> slices;
  ABSL_CHECK(response.Dump(&slices).ok());
  std::string start;
  for (size_t i = 0; i < slices.size() && start.size() < 32; ++i)
    start.append(slices[i].begin(), std::min(slices[i].end(), slices[i].begin() + 32));
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(start.data()),
                                               start.size());
  uint64_t number = 0;
  const bool found = input.ReadTag() == 0x0A && input.ReadVarint64(&number) &&
                     input.ReadTag() == 0x08 && input.ReadVarint64(&number);
  return found ? number : 0;
}

// On the replica's own connection, so that ten thousand fit the usual limit on open files.
class Pulse final : public grpc::ClientBidiReactor<v1::HeartbeatRequest, v1::HeartbeatResponse> {
 public:
  Pulse(const std::shared_ptr<grpc::Channel>& channel, uint32_t slot, uint32_t replicas)
      : stub_(v1::LighthouseService::NewStub(channel)) {
    v1::Member& member = *request_.mutable_member();
    member.set_id(NameOf(slot));
    member.set_incarnation(slot + 1);
    member.mutable_claim()->set_job_id("job");
    member.mutable_claim()->set_generation(1);
    member.mutable_claim()->set_min_members(replicas);
    context_.set_wait_for_ready(true);
    stub_->async()->Heartbeat(&context_, this);
    AddHold();
    StartWrite(&request_);
    StartCall();
  }

  void OnWriteDone(bool /*ok*/) override { StartRead(&response_); }
  void OnReadDone(bool ok) override {
    ABSL_CHECK(ok);
    InASecond([this] { StartWrite(&request_); });
  }

 private:
  std::unique_ptr<v1::LighthouseService::Stub> stub_;
  grpc::ClientContext context_;
  v1::HeartbeatRequest request_;
  v1::HeartbeatResponse response_;
};

class MeshReplica final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  MeshReplica(const std::shared_ptr<grpc::Channel>& channel, uint64_t term, uint32_t slot,
              Stopwatch& stopwatch)
      : stub_(channel), stopwatch_(stopwatch) {
    request_.set_job_id("job");
    request_.set_term(term);
    request_.mutable_version();
    v1::Replica& self = *request_.mutable_replica();
    self.set_worker(NameOf(slot));
    self.set_incarnation(slot + 1);
    self.set_task(slot + 1);
    self.set_slot(slot);
    self.set_address(AddressOf(slot));
    context_.set_wait_for_ready(true);
    stub_.PrepareBidiStreamingCall(&context_, "/regatta.v1.MeshService/Replicate", {}, this);
    StartWrite(&(sending_ = Packed(request_)));
    StartCall();
  }

  void OnWriteDone(bool ok) override {
    ABSL_CHECK(ok);
    StartRead(&heard_);
  }

  void OnReadDone(bool ok) override {
    ABSL_CHECK(ok);
    const uint64_t attempt = AttemptIn(heard_);
    if (attempt <= request_.vote().attempt()) return StartRead(&heard_);
    ABSL_CHECK_EQ(attempt, request_.vote().attempt() + 1);
    if (!stopwatch_.Passed(attempt - 1)) return;
    request_.mutable_version()->set_generation(attempt > 1 ? 1 : 0);
    request_.mutable_version()->set_commits(attempt - 1);
    request_.mutable_vote()->set_attempt(attempt);
    v1::Contribution& part = *request_.mutable_vote()->mutable_contribution();
    part.set_samples(128);
    part.set_loss_sum(99.5);
    part.set_busy_seconds(0.25);
    part.set_bytes_sent(1 << 24);
    part.set_precision("bf16");
    StartWrite(&(sending_ = Packed(request_)));
  }

 private:
  grpc::GenericStub stub_;
  Stopwatch& stopwatch_;
  grpc::ClientContext context_;
  v1::ReplicateRequest request_;
  grpc::ByteBuffer sending_;
  grpc::ByteBuffer heard_;
};

class TorchftReplica {
 public:
  TorchftReplica(const std::string& lighthouse, uint32_t slot, Stopwatch& stopwatch)
      : channel_(Dial(lighthouse)), stub_(channel_), stopwatch_(stopwatch) {
    // A manager adds a UUID to its id, and gives its address as a URL.
    torchft::Member& self = *request_.mutable_requester();
    self.set_replica_id(NameOf(slot) + ":00000000-0000-4000-8000-000000000000");
    self.set_address("http://" + AddressOf(slot));
    self.set_store_address(AddressOf(slot));
    self.set_world_size(1);
    beat_.set_replica_id(self.replica_id());
    Beat();
    Ask();
  }

 private:
  void Beat() {
    auto context = std::make_shared<grpc::ClientContext>();
    heart_->async()->Heartbeat(
        context.get(), &beat_, &answer_,
        [this, context](const grpc::Status&) { InASecond([this] { Beat(); }); });
  }

  void Ask() {
    auto context = std::make_shared<grpc::ClientContext>();
    context->set_wait_for_ready(true);
    sending_ = Packed(request_);
    stub_.UnaryCall(context.get(), "/torchft.LighthouseService/Quorum", {}, &sending_, &heard_,
                    [this, context](const grpc::Status& status) {
                      ABSL_CHECK(status.ok()) << status.error_message();
                      request_.mutable_requester()->set_step(request_.requester().step() + 1);
                      if (stopwatch_.Passed(request_.requester().step())) Ask();
                    });
  }

  std::shared_ptr<grpc::Channel> channel_;
  grpc::GenericStub stub_;
  Stopwatch& stopwatch_;
  torchft::QuorumRequest request_;
  grpc::ByteBuffer sending_;
  grpc::ByteBuffer heard_;
  std::unique_ptr<torchft::LighthouseService::Stub> heart_ =
      torchft::LighthouseService::NewStub(channel_);
  torchft::HeartbeatRequest beat_;
  torchft::HeartbeatResponse answer_;
};

uint64_t AwaitTerm(const std::string& lighthouse) {
  grpc::ClientContext context;
  const auto reader = v1::LighthouseService::NewStub(Dial(lighthouse))->WatchView(&context, {});
  v1::WatchViewResponse response;
  while (response.view().quorums().empty() || !response.view().quorums(0).formed())
    ABSL_CHECK(reader->Read(&response));
  context.TryCancel();
  return response.view().quorums(0).term();
}

}  // namespace

// The replicas are never taken down: the process ends with the measurement.
absl::Duration TimeMeshSteps(const std::string& lighthouse, uint32_t replicas, uint32_t steps) {
  auto& stopwatch = *new Stopwatch(replicas, steps);
  std::vector<std::shared_ptr<grpc::Channel>> channels;
  for (uint32_t slot = 0; slot < replicas; ++slot)
    new Pulse(channels.emplace_back(Dial(lighthouse)), slot, replicas);
  const uint64_t term = AwaitTerm(lighthouse);
  for (uint32_t slot = 0; slot < replicas; ++slot)
    new MeshReplica(channels[slot], term, slot, stopwatch);
  return stopwatch.Await();
}

absl::Duration TimeTorchftSteps(const std::string& lighthouse, uint32_t replicas, uint32_t steps) {
  auto& stopwatch = *new Stopwatch(replicas, steps);
  for (uint32_t slot = 0; slot < replicas; ++slot) new TorchftReplica(lighthouse, slot, stopwatch);
  return stopwatch.Await();
}

}  // namespace regatta
