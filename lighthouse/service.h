#pragma once

#include <condition_variable>
#include <thread>

#include "common/base/sync.h"
#include "common/rpc/metrics.h"
#include "lighthouse/membership.h"
#include "regatta/v1/lighthouse.grpc.pb.h"

namespace regatta {

// InvalidArgument unless `timeout` suits --heartbeat-timeout.
absl::Status CheckHeartbeatTimeout(absl::Duration timeout);

// Membership behind gRPC, with the clock and the lock that it needs.
class LighthouseService final : public v1::LighthouseService::Service {
 public:
  explicit LighthouseService(absl::Duration heartbeat_timeout);
  ~LighthouseService() override;

  // Ends every watch. Call it before the server closes its connections, or watchers would be told
  // that everyone has died.
  void Stop();
  void Collect(Metrics& metrics);

  grpc::Status Heartbeat(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::HeartbeatResponse, v1::HeartbeatRequest>* stream) override;
  grpc::Status WatchView(grpc::ServerContext* context, const v1::WatchViewRequest* request,
                         grpc::ServerWriter<v1::WatchViewResponse>* writer) override;

 private:
  // Calls `change` with the membership and the time, and wakes the watchers if it mattered.
  template <typename Change>
  void Apply(Change change) ABSL_LOCKS_EXCLUDED(mu_);

  Mutex mu_;
  Membership membership_ ABSL_GUARDED_BY(mu_);
  uint64_t streams_ ABSL_GUARDED_BY(mu_) = 0;
  std::condition_variable changed_;
  Latch stopping_;
  std::thread ticker_;
};

}  // namespace regatta
