#include "lighthouse/torchft_service.h"

#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/rpc/client.h"
#include "lighthouse/raw_request.h"

namespace regatta {
namespace {

constexpr absl::Duration kExplainAfter = absl::Seconds(5);

}  // namespace

class TorchftService::Call final : public grpc::ServerUnaryReactor {
 public:
  Call(TorchftService& service, uint64_t number, std::string replica_id, grpc::ByteBuffer& response)
      : service_(service),
        number_(number),
        replica_id_(std::move(replica_id)),
        response_(response) {}

  void Answer(const grpc::ByteBuffer& quorum) {
    response_ = quorum;
    Finish(grpc::Status::OK);
  }

  void OnCancel() override {
    {
      const Lock lock(service_.mu_);
      if (service_.waiting_.erase(number_) == 0) return;
      service_.quorums_.Withdraw(replica_id_, number_);
    }
    Finish(grpc::Status::CANCELLED);
  }
  void OnDone() override { delete this; }

 private:
  TorchftService& service_;
  uint64_t number_;
  std::string replica_id_;
  grpc::ByteBuffer& response_;
};

// Clients name their process groups after the quorum's id. The ids start from the current time, so
// a restarted lighthouse does not repeat one.
TorchftService::TorchftService(QuorumRules rules, absl::Duration heartbeat_timeout,
                               absl::Duration tick)
    : quorums_(rules, heartbeat_timeout, absl::ToUnixMillis(absl::Now())), ticker_([this, tick] {
        while (!stopping_.Await(tick)) Decide();
      }) {}

TorchftService::~TorchftService() {
  stopping_.Raise();
  ticker_.join();
}

void TorchftService::Collect(Metrics& metrics) {
  const Lock lock(mu_);
  metrics.Add("regatta_torchft_replicas", "Live torchft replicas.", quorums_.alive());
  metrics.Add("regatta_torchft_quorum_size", "Of the last torchft quorum.", quorums_.quorum_size());
}

void TorchftService::Decide() {
  torchft::QuorumResponse response;
  std::vector<Call*> answered;
  {
    const Lock lock(mu_);
    const absl::Time now = MonotonicNow();
    std::optional<TorchftQuorums::Issued> issued = quorums_.Decide(now);
    if (issued || waiting_.empty()) explained_ = now;
    if (now - explained_ >= kExplainAfter) {
      explained_ = now;
      LogInfo("no torchft quorum yet: ", quorums_.Explain());
    }
    if (!issued) return;
    const torchft::Quorum& quorum = *response.mutable_quorum() = std::move(issued->quorum);
    for (const uint64_t call : issued->calls) answered.push_back(waiting_.extract(call).mapped());
    if (std::exchange(logged_id_, quorum.quorum_id()) != quorum.quorum_id()) {
      LogInfo("torchft quorum ", logged_id_, " has ",
              Counted(quorum.participants_size(), "replica"));
    }
  }
  *response.mutable_quorum()->mutable_created() = ToProto(absl::Now());
  const grpc::Slice encoded(response.SerializeAsString());
  for (Call* call : answered) call->Answer({&encoded, 1});
}

grpc::ServerUnaryReactor* TorchftService::Quorum(grpc::CallbackServerContext* context,
                                                 const grpc::ByteBuffer* bytes,
                                                 grpc::ByteBuffer* response) {
  torchft::QuorumRequest request;
  absl::Status asked = ParseRequest(*bytes, request);
  Call* call = nullptr;
  bool due = false;
  if (asked.ok()) {
    const Lock lock(mu_);
    asked = quorums_.Ask(request.requester(), ++calls_, MonotonicNow());
    if (asked.ok())
      call = waiting_[calls_] =
          new Call(*this, calls_, request.requester().replica_id(), *response);
    due = quorums_.MayBeComplete();
  }
  if (due) Decide();
  if (call != nullptr) return call;
  grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(asked));
  return reactor;
}

grpc::ServerUnaryReactor* TorchftService::Heartbeat(grpc::CallbackServerContext* context,
                                                    const torchft::HeartbeatRequest* request,
                                                    torchft::HeartbeatResponse* /*response*/) {
  grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
  const Lock lock(mu_);
  reactor->Finish(ToGrpc(quorums_.Heartbeat(request->replica_id(), MonotonicNow())));
  return reactor;
}

}  // namespace regatta
