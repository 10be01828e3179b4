#pragma once

#include <map>
#include <string>
#include <thread>

#include "common/base/sync.h"
#include "common/rpc/metrics.h"
#include "lighthouse/torchft_quorums.h"
#include "torchft/lighthouse.grpc.pb.h"

namespace regatta {

// torchft's protocol over TorchftQuorums. A call that waits takes no thread, and a quorum is
// encoded once for all.
class TorchftService final : public torchft::LighthouseService::WithRawCallbackMethod_Quorum<
                                 torchft::LighthouseService::WithCallbackMethod_Heartbeat<
                                     torchft::LighthouseService::Service>> {
 public:
  // It decides on a request that may complete a quorum, and every `tick`.
  TorchftService(QuorumRules rules, absl::Duration heartbeat_timeout, absl::Duration tick);
  ~TorchftService() override;

  void Collect(Metrics& metrics);

  grpc::ServerUnaryReactor* Quorum(grpc::CallbackServerContext* context,
                                   const grpc::ByteBuffer* bytes,
                                   grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* Heartbeat(grpc::CallbackServerContext* context,
                                      const torchft::HeartbeatRequest* request,
                                      torchft::HeartbeatResponse* response) override;

 private:
  class Call;

  void Decide() ABSL_LOCKS_EXCLUDED(mu_);

  Mutex mu_;
  TorchftQuorums quorums_ ABSL_GUARDED_BY(mu_);
  uint64_t calls_ ABSL_GUARDED_BY(mu_) = 0;
  // Whoever takes a call from here finishes it.
  std::map<uint64_t, Call*> waiting_ ABSL_GUARDED_BY(mu_);
  int64_t logged_id_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time explained_ ABSL_GUARDED_BY(mu_) = MonotonicNow();
  Latch stopping_;
  std::thread ticker_;
};

}  // namespace regatta
