#pragma once

#include <atomic>

#include "common/rpc/guard.h"
#include "lighthouse/state.h"
#include "regatta/v1/mesh.grpc.pb.h"

namespace regatta {

// The RPCs of mesh.proto. A replica's stream takes no thread.
class MeshService final
    : public v1::MeshService::WithRawCallbackMethod_Replicate<v1::MeshService::Service> {
 public:
  MeshService(LighthouseState& state, Guard& guard) : state_(state), guard_(guard) {}

  grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* Replicate(
      grpc::CallbackServerContext* context) override;
  grpc::Status Share(grpc::ServerContext* context, const v1::ShareRequest* request,
                     v1::ShareResponse* response) override;

 private:
  LighthouseState& state_;
  Guard& guard_;
  std::atomic<uint64_t> streams_ = 0;
};

}  // namespace regatta
