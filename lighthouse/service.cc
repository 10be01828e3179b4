#include "lighthouse/service.h"

#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/rpc/client.h"

namespace regatta {
namespace {

// Members' phases and progress reach watchers this often.
constexpr absl::Duration kViewPeriod = absl::Milliseconds(500);
// The pause after sending a view. Changes within it share the next view. A view is made under the
// lock, so large ones are sent less often.
absl::Duration SpacingAfter(const v1::View& view) {
  return absl::Milliseconds(2) + absl::Microseconds(20) * view.members_size();
}

// Reads and answers in turn, and takes no thread meanwhile.
class HeartbeatStream final
    : public grpc::ServerBidiReactor<v1::HeartbeatRequest, v1::HeartbeatResponse> {
 public:
  HeartbeatStream(LighthouseState& state, Guard& guard, grpc::CallbackServerContext& context,
                  uint64_t number)
      : state_(state), guard_(guard), context_(context), number_(number) {
    StartRead(&request_);
  }

  void OnReadDone(bool ok) override {
    const absl::Status heard = ok ? Hear() : absl::OkStatus();
    ok&& heard.ok() ? StartWrite(&response_) : Leave(heard);
  }
  void OnWriteDone(bool ok) override { ok ? StartRead(&request_) : Leave(absl::OkStatus()); }
  void OnDone() override { delete this; }

 private:
  absl::Status Hear() {
    if (id_.empty()) id_ = request_.member().id();
    if (id_ != request_.member().id())
      return absl::InvalidArgumentError("a stream carries the heartbeats of one id.");
    RETURN_IF_ERROR(guard_.CheckIs(context_, id_));
    return state_.Update([&](Membership& membership, Meshes&, absl::Time now) {
      *response_.mutable_heartbeat_timeout() = ToProto(membership.timeout());
      *response_.mutable_period() = ToProto(membership.period());
      return membership.Heartbeat(request_.member(), number_, now);
    });
  }

  void Leave(const absl::Status& status) {
    state_.Update([&](Membership& membership, Meshes&, absl::Time now) {
      membership.Disconnect(id_, number_, now);
    });
    Finish(ToGrpc(status));
  }

  LighthouseState& state_;
  Guard& guard_;
  grpc::CallbackServerContext& context_;
  const uint64_t number_;
  std::string id_;
  v1::HeartbeatRequest request_;
  v1::HeartbeatResponse response_;
};

}  // namespace

absl::Status CheckHeartbeatTimeout(absl::Duration timeout) {
  if (timeout >= absl::Milliseconds(500) && timeout <= absl::Hours(1)) return absl::OkStatus();
  return absl::InvalidArgumentError("--heartbeat-timeout must be from 500ms to 1h.");
}

void LighthouseService::Collect(Metrics& metrics) {
  state_.Update([&](const Membership& membership, const Meshes& meshes, absl::Time) {
    metrics.Add("regatta_lighthouse_members", "Live members.", membership.View().members_size());
    // A label must be unique, so of the quorums that claim one job only the oldest is shown.
    std::map<std::string_view, std::string> shown;
    for (const auto& [name, quorum] : membership.quorums()) {
      std::string& oldest = shown[quorum.job_id];
      if (oldest.empty() || quorum.born < membership.FindQuorum(oldest)->born) oldest = name;
    }
    for (const auto& [job_id, name] : shown) {
      const Metrics::Labels of_job = {{"job_id", job_id}};
      const Membership::JobQuorum& quorum = *membership.FindQuorum(name);
      metrics.Add("regatta_quorum_changes_total", "Members that joined or left a job.",
                  quorum.changes, of_job);
      metrics.Add("regatta_quorum_size", "Live members of a job.", quorum.members.size(), of_job);
      if (!meshes.all().contains(name)) continue;
      const Mesh& mesh = meshes.all().at(name);
      metrics.Add("regatta_mesh_commits_total", "Attempts committed in this generation.",
                  mesh.commits(), of_job);
      metrics.Add("regatta_mesh_heals_total",
                  "Replicas told to heal from a peer in this generation.", mesh.heals(), of_job);
      metrics.Add("regatta_mesh_aborts_total", "Attempts aborted in this generation.",
                  mesh.aborts(), of_job);
    }
  });
}

grpc::ServerBidiReactor<v1::HeartbeatRequest, v1::HeartbeatResponse>* LighthouseService::Heartbeat(
    grpc::CallbackServerContext* context) {
  return new HeartbeatStream(state_, guard_, *context, ++streams_);
}

grpc::Status LighthouseService::WatchView(grpc::ServerContext* context,
                                          const v1::WatchViewRequest* /*request*/,
                                          grpc::ServerWriter<v1::WatchViewResponse>* writer) {
  v1::WatchViewResponse response;
  uint64_t seen = 0;
  while (std::optional<v1::View> view = state_.AwaitView(seen, kViewPeriod)) {
    if (const absl::Status valid = guard_.Caller(*context).status(); !valid.ok())
      return ToGrpc(valid);
    *response.mutable_view() = *std::move(view);
    if (!writer->Write(response)) break;
    absl::SleepFor(SpacingAfter(response.view()));
  }
  return {grpc::StatusCode::UNAVAILABLE, "the lighthouse is stopping."};
}

}  // namespace regatta
