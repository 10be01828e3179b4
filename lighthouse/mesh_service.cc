#include "lighthouse/mesh_service.h"

#include <thread>

#include <algorithm>
#include "common/base/status_macros.h"
#include "common/rpc/client.h"

namespace regatta {
namespace {

// Repeating a response keeps a proxy from closing the stream as idle.
constexpr absl::Duration kLongestWait = absl::Seconds(1);

}  // namespace

grpc::Status MeshService::Replicate(
    grpc::ServerContext* context,
    grpc::ServerReaderWriter<v1::ReplicateResponse, v1::ReplicateRequest>* stream) {
  v1::ReplicateRequest request;
  if (!stream->Read(&request)) return grpc::Status::OK;
  const Meshes::Stream own{request.job_id(), request.term(), request.replica().worker(),
                           ++streams_};
  const auto hear = [&] {
    RETURN_IF_ERROR(guard_.CheckIs(*context, own.worker));
    return engine_.Update([&](Membership&, Meshes& meshes, absl::Time now) {
      return meshes.Hear(own, request, now);
    });
  };
  absl::Status status = hear();
  if (!status.ok()) return ToGrpc(status);

  std::atomic<bool> closed = false;
  std::thread writer([&] {
    v1::ReplicateResponse response;
    std::optional<uint64_t> sent;
    do {
      engine_.AwaitMesh(own.job_id, kLongestWait, [&](const Meshes& meshes) {
        const uint64_t revision = meshes.Revision(own);
        if (std::exchange(sent, revision) == revision) return closed.load();
        response = meshes.ResponseTo(own);
        return true;
      });
    } while (!closed && stream->Write(response) && !response.over());
  });
  while (status.ok() && stream->Read(&request)) status = hear();
  closed = true;
  engine_.Update([&](Membership&, Meshes& meshes, absl::Time now) { meshes.Disconnect(own, now); });
  writer.join();
  return ToGrpc(status);
}

grpc::Status MeshService::Share(grpc::ServerContext* context, const v1::ShareRequest* request,
                                v1::ShareResponse* response) {
  const absl::StatusOr<Grant> caller = guard_.Caller(*context);
  if (!caller.ok()) return ToGrpc(caller.status());
  const auto is_member = [&](const Membership& membership, Meshes&, absl::Time) {
    const Membership::JobQuorum* quorum = membership.FindQuorum(request->job_id());
    return quorum != nullptr && std::ranges::any_of(quorum->members, [&](const auto& member) {
             return caller->Covers(member.first);
           });
  };
  if (!engine_.Update(is_member))
    return {grpc::StatusCode::ABORTED, "this worker is not in the job's quorum."};
  absl::StatusOr<v1::ShareResponse> shared;
  const auto answered = [&](Meshes& meshes) {
    shared = meshes.Share(*request);
    return !shared.ok() || shared->has_value();
  };
  if (!engine_.Update([&](Membership&, Meshes& meshes, absl::Time) { return answered(meshes); })) {
    engine_.AwaitMesh(request->job_id(), kLongestWait, answered);
  }
  if (shared.ok()) *response = *shared;
  return ToGrpc(shared.status());
}

}  // namespace regatta
