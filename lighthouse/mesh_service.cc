#include "lighthouse/mesh_service.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/rpc/client.h"
#include "lighthouse/raw_request.h"

namespace regatta {
namespace {

constexpr absl::Duration kLongestWait = absl::Seconds(1);

// One replica's Replicate call. The call is finished once reading has ended and no write is in
// flight, by whichever of the two comes last. The state's lock guards `writing_`, `end_` and
// `cursor_`.
class ReplicaStream final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                            public LighthouseState::Subscriber {
 public:
  ReplicaStream(LighthouseState& state, Guard& guard, grpc::CallbackServerContext& context,
                uint64_t number)
      : state_(state), guard_(guard), context_(context), number_(number) {
    StartRead(&heard_);
  }

  const Meshes::Stream& stream() const override { return stream_; }

  void Serve(const Mesh::Standing& standing, ReplicaFeed& feed, absl::Duration heartbeat_timeout,
             bool idle) override {
    if (writing_) return;
    std::optional<grpc::ByteBuffer> news = feed.Next(standing, heartbeat_timeout, cursor_);
    if (!news && !idle) return;
    writing_ = true;
    StartWrite(&(sending_ = news ? *news : ReplicaFeed::Repeat()));
  }

  void OnReadDone(bool ok) override {
    const absl::Status heard = ok ? Hear() : absl::OkStatus();
    if (ok && heard.ok()) return StartRead(&heard_);
    bool last = false;
    state_.Unsubscribe(*this, [&] {
      end_ = ToGrpc(heard);
      last = !writing_;
    });
    if (last) Finish(ToGrpc(heard));
  }

  void OnWriteDone(bool ok) override {
    std::optional<grpc::Status> end;
    state_.Subscribe(*this, [&] {
      writing_ = false;
      end = end_;
      return ok && !end;
    });
    if (end) Finish(*end);
  }

  void OnDone() override { delete this; }

 private:
  absl::Status Hear() {
    v1::ReplicateRequest request;
    RETURN_IF_ERROR(ParseRequest(heard_, request));
    const bool first = stream_.number == 0;
    if (first)
      stream_ = {QuorumName(request.job_id(), request.quorum_key()), request.term(),
                 request.replica().worker(), number_};
    RETURN_IF_ERROR(guard_.CheckIs(context_, stream_.worker));
    RETURN_IF_ERROR(state_.Update([&](Membership&, Meshes& meshes, absl::Time now) {
      return meshes.Hear(stream_, request, now);
    }));
    if (first) state_.Subscribe(*this, [] { return true; });
    return absl::OkStatus();
  }

  LighthouseState& state_;
  Guard& guard_;
  grpc::CallbackServerContext& context_;
  const uint64_t number_;
  Meshes::Stream stream_;
  grpc::ByteBuffer heard_;
  grpc::ByteBuffer sending_;
  bool writing_ = false;
  std::optional<grpc::Status> end_;
  ReplicaFeed::Cursor cursor_;
};

}  // namespace

grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* MeshService::Replicate(
    grpc::CallbackServerContext* context) {
  return new ReplicaStream(state_, guard_, *context, ++streams_);
}

grpc::Status MeshService::Share(grpc::ServerContext* context, const v1::ShareRequest* request,
                                v1::ShareResponse* response) {
  const absl::StatusOr<Grant> caller = guard_.Caller(*context);
  if (!caller.ok()) return ToGrpc(caller.status());
  const std::string name = QuorumName(request->job_id(), request->quorum_key());
  const auto is_member = [&](const Membership& membership, Meshes&, absl::Time) {
    const Membership::JobQuorum* quorum = membership.FindQuorum(name);
    return quorum != nullptr && std::ranges::any_of(quorum->members, [&](const auto& member) {
             return caller->Covers(member.first);
           });
  };
  if (!state_.Update(is_member))
    return {grpc::StatusCode::ABORTED, "this worker is not in the job's quorum."};
  absl::StatusOr<v1::ShareResponse> shared;
  const auto answered = [&](Meshes& meshes) {
    shared = meshes.Share(*request);
    return !shared.ok() || shared->has_value();
  };
  if (!state_.Update([&](Membership&, Meshes& meshes, absl::Time) { return answered(meshes); })) {
    state_.AwaitMesh(name, kLongestWait, answered);
  }
  if (shared.ok()) *response = *shared;
  return ToGrpc(shared.status());
}

}  // namespace regatta
