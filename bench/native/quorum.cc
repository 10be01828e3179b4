#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/client_callback.h>

#include <functional>
#include <latch>
#include <map>
#include <semaphore>

#include <grpc/event_engine/event_engine.h>
#include "absl/log/absl_check.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_format.h"
#include "bench/native/loads.h"
#include "common/base/sync.h"
#include "common/base/time.h"
#include "common/rpc/client.h"
#include "regatta/v1/lighthouse.grpc.pb.h"
#include "regatta/v1/mesh.pb.h"
#include "torchft/lighthouse.grpc.pb.h"

namespace regatta {
namespace {

constexpr uint32_t kWarmUpSteps = 2;
// Replicas that connect at once. Thousands would overflow the listener's backlog and time out.
constexpr ptrdiff_t kDoors = 100;
using Doors = std::counting_semaphore<kDoors>;

std::string NameOf(uint32_t replica) { return absl::StrFormat("replica-%05d", replica); }
std::string JobOf(uint32_t replica, uint32_t per_mesh) {
  return absl::StrFormat("job-%d", replica / per_mesh);
}
std::string AddressOf(uint32_t replica) {
  return absl::StrFormat("10.0.%d.%d:40000", replica / 256, replica % 256);
}

grpc::ByteBuffer Packed(const google::protobuf::Message& message) {
  grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

template <typename Action>
void After(absl::Duration wait, Action action) {
  static const auto kEngine = grpc_event_engine::experimental::GetDefaultEventEngine();
  kEngine->RunAfter(absl::ToChronoNanoseconds(wait), action);
}

// Holds every replica back until all have been through the warm-up, and times the rest.
class Stopwatch {
 public:
  Stopwatch(uint32_t replicas, uint32_t steps) : steps_(steps), warm_(replicas), done_(replicas) {}

  // Calls `next` when the replica should take another step, if it should.
  void Passed(uint32_t step, std::function<void()> next) {
    if (step == kWarmUpSteps + steps_) return done_.count_down();
    if (step != kWarmUpSteps) return next();
    const Lock lock(mu_);
    held_.push_back(std::move(next));
    warm_.count_down();
  }

  absl::Duration Await() {
    warm_.wait();
    const absl::Time start = MonotonicNow();
    const Lock lock(mu_);
    for (const auto& next : held_) next();
    done_.wait();
    return (MonotonicNow() - start) / steps_;
  }

 private:
  uint32_t steps_;
  std::latch warm_;
  std::latch done_;
  Mutex mu_;
  std::vector<std::function<void()>> held_ ABSL_GUARDED_BY(mu_);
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
  Pulse(const std::shared_ptr<grpc::Channel>& channel, uint32_t replica, uint32_t per_mesh,
        Doors& doors)
      : stub_(v1::LighthouseService::NewStub(channel)), doors_(&doors) {
    doors.acquire();
    v1::Member& member = *request_.mutable_member();
    member.set_id(NameOf(replica));
    member.set_incarnation(replica + 1);
    member.mutable_claim()->set_job_id(JobOf(replica, per_mesh));
    member.mutable_claim()->set_generation(1);
    member.mutable_claim()->set_min_members(per_mesh);
    context_.set_wait_for_ready(true);
    stub_->async()->Heartbeat(&context_, this);
    AddHold();
    StartWrite(&request_);
    StartCall();
  }

  void OnWriteDone(bool /*ok*/) override { StartRead(&response_); }
  void OnReadDone(bool ok) override {
    ABSL_CHECK(ok);
    if (doors_ != nullptr) std::exchange(doors_, nullptr)->release();
    After(FromProto(response_.period()), [this] { StartWrite(&request_); });
  }

 private:
  std::unique_ptr<v1::LighthouseService::Stub> stub_;
  Doors* doors_;  // Until the first answer.
  grpc::ClientContext context_;
  v1::HeartbeatRequest request_;
  v1::HeartbeatResponse response_;
};

class MeshReplica final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  MeshReplica(const std::shared_ptr<grpc::Channel>& channel, uint64_t term, uint32_t replica,
              uint32_t per_mesh, Stopwatch& stopwatch)
      : stub_(channel), stopwatch_(stopwatch) {
    request_.set_job_id(JobOf(replica, per_mesh));
    request_.set_term(term);
    request_.mutable_version();
    v1::Replica& self = *request_.mutable_replica();
    self.set_worker(NameOf(replica));
    self.set_incarnation(replica + 1);
    self.set_task(replica + 1);
    self.set_slot(replica % per_mesh);
    self.set_address(AddressOf(replica));
    context_.set_wait_for_ready(true);
    stub_.PrepareBidiStreamingCall(&context_, "/regatta.v1.MeshService/Replicate", {}, this);
    AddHold();
    StartWrite(&(sending_ = Packed(request_)));
    StartCall();
  }

  void OnWriteDone(bool ok) override {
    ABSL_CHECK(ok);
    StartRead(&heard_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return RemoveHold();
    const uint64_t attempt = AttemptIn(heard_);
    if (attempt <= request_.vote().attempt()) return StartRead(&heard_);
    ABSL_CHECK_EQ(attempt, request_.vote().attempt() + 1);
    stopwatch_.Passed(attempt - 1, [this, attempt] { Vote(attempt); });
  }

  void OnDone(const grpc::Status& status) override {
    ABSL_LOG(FATAL) << "a replica's stream ended: " << FromGrpc(status);
  }

 private:
  void Vote(uint64_t attempt) {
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
        [this, context](const grpc::Status&) { After(absl::Seconds(1), [this] { Beat(); }); });
  }

  void Ask() {
    auto context = std::make_shared<grpc::ClientContext>();
    context->set_wait_for_ready(true);
    sending_ = Packed(request_);
    stub_.UnaryCall(context.get(), "/torchft.LighthouseService/Quorum", {}, &sending_, &heard_,
                    [this, context](const grpc::Status& status) {
                      ABSL_CHECK(status.ok()) << status.error_message();
                      request_.mutable_requester()->set_step(request_.requester().step() + 1);
                      stopwatch_.Passed(request_.requester().step(), [this] { Ask(); });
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

// By job.
std::map<std::string, uint64_t> AwaitTerms(const std::string& lighthouse, size_t meshes) {
  grpc::ClientContext context;
  const auto reader = v1::LighthouseService::NewStub(Dial(lighthouse))->WatchView(&context, {});
  std::map<std::string, uint64_t> terms;
  for (v1::WatchViewResponse response; terms.size() < meshes;) {
    ABSL_CHECK(reader->Read(&response));
    for (const v1::Quorum& quorum : response.view().quorums()) {
      if (quorum.formed()) terms[quorum.job_id()] = quorum.term();
    }
  }
  context.TryCancel();
  return terms;
}

}  // namespace

// The replicas are never taken down: the process ends with the measurement.
absl::Duration TimeMeshSteps(const std::string& lighthouse, uint32_t replicas, uint32_t steps,
                             uint32_t meshes) {
  ABSL_CHECK(meshes > 0 && replicas % meshes == 0) << "the meshes must be of one size";
  const uint32_t per_mesh = replicas / meshes;
  auto& stopwatch = *new Stopwatch(replicas, steps);
  auto& doors = *new Doors(kDoors);
  std::vector<std::shared_ptr<grpc::Channel>> channels;
  for (uint32_t i = 0; i < replicas; ++i)
    new Pulse(channels.emplace_back(Dial(lighthouse)), i, per_mesh, doors);
  const std::map<std::string, uint64_t> terms = AwaitTerms(lighthouse, meshes);
  for (uint32_t i = 0; i < replicas; ++i)
    new MeshReplica(channels[i], terms.at(JobOf(i, per_mesh)), i, per_mesh, stopwatch);
  return stopwatch.Await();
}

absl::Duration TimeTorchftSteps(const std::string& lighthouse, uint32_t replicas, uint32_t steps) {
  auto& stopwatch = *new Stopwatch(replicas, steps);
  for (uint32_t slot = 0; slot < replicas; ++slot) new TorchftReplica(lighthouse, slot, stopwatch);
  return stopwatch.Await();
}

}  // namespace regatta
