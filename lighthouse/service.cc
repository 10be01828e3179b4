#include "lighthouse/service.h"

#include "absl/time/clock.h"
#include "common/rpc/client.h"

namespace regatta {
namespace {

// Members' phases and progress reach watchers this often.
constexpr absl::Duration kViewPeriod = absl::Milliseconds(500);
// Changes within this time share a view.
constexpr absl::Duration kViewSpacing = absl::Milliseconds(2);

}  // namespace

absl::Status CheckHeartbeatTimeout(absl::Duration timeout) {
  if (timeout >= absl::Milliseconds(500) && timeout <= absl::Hours(1)) return absl::OkStatus();
  return absl::InvalidArgumentError("--heartbeat-timeout must be from 500ms to 1h.");
}

void LighthouseService::Collect(Metrics& metrics) {
  engine_.Update([&](const Membership& membership, const Meshes& meshes, absl::Time) {
    const v1::View view = membership.View();
    metrics.Add("regatta_lighthouse_members", "Live members.", view.members_size());
    for (const v1::Quorum& quorum : view.quorums()) {
      metrics.Add("regatta_quorum_changes_total", "Members that joined or left a job.",
                  membership.FindQuorum(quorum.job_id())->changes, {{"job_id", quorum.job_id()}});
      metrics.Add("regatta_quorum_size", "Live members of a job.", quorum.members_size(),
                  {{"job_id", quorum.job_id()}});
    }
    for (const auto& [job_id, mesh] : meshes.all()) {
      metrics.Add("regatta_mesh_commits_total", "Attempts committed in this generation.",
                  mesh.commits(), {{"job_id", job_id}});
      metrics.Add("regatta_mesh_heals_total",
                  "Replicas told to heal from a peer in this generation.", mesh.heals(),
                  {{"job_id", job_id}});
      metrics.Add("regatta_mesh_aborts_total", "Attempts aborted in this generation.",
                  mesh.aborts(), {{"job_id", job_id}});
    }
  });
}

grpc::Status LighthouseService::Heartbeat(
    grpc::ServerContext* context,
    grpc::ServerReaderWriter<v1::HeartbeatResponse, v1::HeartbeatRequest>* stream) {
  const uint64_t number = ++streams_;
  v1::HeartbeatRequest request;
  v1::HeartbeatResponse response;
  std::string id;
  absl::Status status;
  while (stream->Read(&request)) {
    if (id.empty()) id = request.member().id();
    status = guard_.CheckIs(*context, id);
    if (!status.ok()) break;
    status = engine_.Update([&](Membership& membership, Meshes&, absl::Time now) {
      *response.mutable_heartbeat_timeout() = ToProto(membership.timeout());
      return id == request.member().id()
                 ? membership.Heartbeat(request.member(), number, now)
                 : absl::InvalidArgumentError("a stream carries the heartbeats of one id.");
    });
    if (!status.ok() || !stream->Write(response)) break;
  }
  engine_.Update([&](Membership& membership, Meshes&, absl::Time now) {
    membership.Disconnect(id, number, now);
  });
  return ToGrpc(status);
}

grpc::Status LighthouseService::WatchView(grpc::ServerContext* context,
                                          const v1::WatchViewRequest* /*request*/,
                                          grpc::ServerWriter<v1::WatchViewResponse>* writer) {
  v1::WatchViewResponse response;
  uint64_t seen = 0;
  while (std::optional<v1::View> view = engine_.AwaitView(seen, kViewPeriod)) {
    if (const absl::Status valid = guard_.Caller(*context).status(); !valid.ok())
      return ToGrpc(valid);
    *response.mutable_view() = *std::move(view);
    if (!writer->Write(response)) break;
    absl::SleepFor(kViewSpacing);
  }
  return {grpc::StatusCode::UNAVAILABLE, "the lighthouse is stopping."};
}

}  // namespace regatta
