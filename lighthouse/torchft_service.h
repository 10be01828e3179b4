#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "common/base/sync.h"
#include "common/rpc/metrics.h"
#include "lighthouse/torchft_quorums.h"
#include "torchft/lighthouse.grpc.pb.h"

namespace regatta {

// torchft's protocol over TorchftQuorums.
class TorchftService final : public torchft::LighthouseService::Service {
 public:
  // It decides on each request, and every `tick`.
  TorchftService(QuorumRules rules, absl::Duration heartbeat_timeout, absl::Duration tick);
  ~TorchftService() override;

  void Collect(Metrics& metrics);

  grpc::Status Quorum(grpc::ServerContext* context, const torchft::QuorumRequest* request,
                      torchft::QuorumResponse* response) override;
  grpc::Status Heartbeat(grpc::ServerContext* context, const torchft::HeartbeatRequest* request,
                         torchft::HeartbeatResponse* response) override;

 private:
  void Decide() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  TorchftQuorums quorums_ ABSL_GUARDED_BY(mu_);
  uint64_t calls_ ABSL_GUARDED_BY(mu_) = 0;
  // By call, until its handler takes it.
  std::map<uint64_t, std::shared_ptr<const torchft::Quorum>> answers_ ABSL_GUARDED_BY(mu_);
  int64_t logged_id_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time explained_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  std::condition_variable answered_;
  Latch stopping_;
  std::thread ticker_;
};

}  // namespace regatta
