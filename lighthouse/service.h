#pragma once

#include <atomic>
#include <vector>

#include "common/rpc/metrics.h"
#include "lighthouse/mesh_service.h"
#include "lighthouse/state.h"
#include "regatta/v1/lighthouse.grpc.pb.h"

namespace regatta {

// InvalidArgument unless `timeout` suits --heartbeat-timeout.
absl::Status CheckHeartbeatTimeout(absl::Duration timeout);

// A whole lighthouse, standalone or embedded. It serves lighthouse.proto itself.
class LighthouseService final
    : public v1::LighthouseService::WithCallbackMethod_Heartbeat<v1::LighthouseService::Service> {
 public:
  explicit LighthouseService(absl::Duration heartbeat_timeout, Guard& guard = Guard::None())
      : guard_(guard), state_(heartbeat_timeout), mesh_(state_, guard) {}

  std::vector<grpc::Service*> services() { return {this, &mesh_}; }
  // Ends every watch. Call it before the server closes its connections, or watchers would be told
  // that everyone has died.
  void Stop() { state_.Stop(); }
  void Collect(Metrics& metrics);

  grpc::ServerBidiReactor<v1::HeartbeatRequest, v1::HeartbeatResponse>* Heartbeat(
      grpc::CallbackServerContext* context) override;
  grpc::Status WatchView(grpc::ServerContext* context, const v1::WatchViewRequest* request,
                         grpc::ServerWriter<v1::WatchViewResponse>* writer) override;

 private:
  Guard& guard_;
  LighthouseState state_;
  MeshService mesh_;
  std::atomic<uint64_t> streams_ = 0;
};

}  // namespace regatta
