#include "lighthouse/torchft_service.h"

#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/rpc/client.h"

namespace regatta {
namespace {

// How soon a call that its client has given up is noticed.
constexpr absl::Duration kPoll = absl::Milliseconds(50);
constexpr absl::Duration kExplainAfter = absl::Seconds(5);

}  // namespace

// Clients name their process groups after the id. Starting from the date, a restarted lighthouse
// does not repeat one.
TorchftService::TorchftService(QuorumRules rules, absl::Duration heartbeat_timeout,
                               absl::Duration tick)
    : quorums_(rules, heartbeat_timeout, absl::ToUnixMillis(absl::Now())), ticker_([this, tick] {
        while (!stopping_.Await(tick)) {
          const Lock lock(mu_);
          Decide();
        }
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
  std::optional<TorchftQuorums::Issued> issued = quorums_.Decide(MonotonicNow());
  if (!issued) return;
  *issued->quorum.mutable_created() = ToProto(absl::Now());
  const auto quorum = std::make_shared<const torchft::Quorum>(std::move(issued->quorum));
  for (const uint64_t call : issued->calls) answers_[call] = quorum;
  answered_.notify_all();
  if (std::exchange(logged_id_, quorum->quorum_id()) != quorum->quorum_id()) {
    LogInfo("torchft quorum ", logged_id_, " has ",
            Counted(quorum->participants_size(), "replica"));
  }
}

grpc::Status TorchftService::Quorum(grpc::ServerContext* context,
                                    const torchft::QuorumRequest* request,
                                    torchft::QuorumResponse* response) {
  Lock lock(mu_);
  const uint64_t call = ++calls_;
  const absl::Time start = MonotonicNow();
  if (const absl::Status asked = quorums_.Ask(request->requester(), call, start); !asked.ok()) {
    return ToGrpc(asked);
  }
  Decide();
  while (!answers_.contains(call) && !context->IsCancelled()) {
    if (MonotonicNow() - std::max(start, explained_) >= kExplainAfter) {
      explained_ = MonotonicNow();
      LogInfo("no torchft quorum yet: ", quorums_.Explain());
    }
    lock.Wait(answered_, kPoll);
  }
  if (const auto answer = answers_.extract(call)) {
    *response->mutable_quorum() = *answer.mapped();
    return grpc::Status::OK;
  }
  quorums_.Withdraw(request->requester().replica_id(), call);
  return grpc::Status::CANCELLED;
}

grpc::Status TorchftService::Heartbeat(grpc::ServerContext* /*context*/,
                                       const torchft::HeartbeatRequest* request,
                                       torchft::HeartbeatResponse* /*response*/) {
  const Lock lock(mu_);
  return ToGrpc(quorums_.Heartbeat(request->replica_id(), MonotonicNow()));
}

}  // namespace regatta
