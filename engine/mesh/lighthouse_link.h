// A replica's calls to the lighthouse.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/rpc/client.h"
#include "engine/mesh/rendezvous.h"
#include "regatta/v1/mesh.grpc.pb.h"

namespace regatta {

// The Replicate stream. A thread of its own reads it and reconnects, until it is destroyed.
class LighthouseLink {
 public:
  using Response = std::shared_ptr<const v1::ReplicateResponse>;

  LighthouseLink(const std::string& address, v1::ReplicateRequest first);
  ~LighthouseLink();

  // It is sent again on each new connection.
  void Send(const v1::ReplicateRequest& request);
  // The last one stands while the lighthouse cannot be reached. Never null.
  Response Latest() const;
  // The same, after waiting at most `limit` for another than `seen`.
  Response AwaitOther(const Response& seen, absl::Duration limit) const;
  std::shared_ptr<Rendezvous> RendezvousOf(uint64_t group) const;

 private:
  using Stream = grpc::ClientReaderWriter<v1::ReplicateRequest, v1::ReplicateResponse>;

  absl::Status Converse();
  void Publish(v1::ReplicateResponse response);

  const std::shared_ptr<v1::MeshService::Stub> stub_;
  Canceller canceller_;
  mutable Mutex writing_;
  v1::ReplicateRequest request_ ABSL_GUARDED_BY(writing_);
  Stream* stream_ ABSL_GUARDED_BY(writing_) = nullptr;
  mutable Mutex mu_;
  mutable Condition arrived_;
  Response latest_ ABSL_GUARDED_BY(mu_) = std::make_shared<v1::ReplicateResponse>();
  std::thread thread_;
};

}  // namespace regatta
