#include "lighthouse/service.h"

#include "common/base/random.h"
#include "common/rpc/client.h"

namespace regatta {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);
// Members' phases and progress reach watchers this often.
constexpr absl::Duration kViewPeriod = absl::Milliseconds(500);
// Changes within this time share a view.
constexpr absl::Duration kViewSpacing = absl::Milliseconds(2);

}  // namespace

absl::Status CheckHeartbeatTimeout(absl::Duration timeout) {
  if (timeout >= absl::Milliseconds(500) && timeout <= absl::Hours(1)) return absl::OkStatus();
  return absl::InvalidArgumentError("--heartbeat-timeout must be from 500ms to 1h.");
}

template <typename Change>
void LighthouseService::Apply(Change change) {
  const Lock lock(mu_);
  const uint64_t before = membership_.revision();
  change(membership_, MonotonicNow());
  if (membership_.revision() != before) changed_.notify_all();
}

LighthouseService::LighthouseService(absl::Duration heartbeat_timeout)
    : membership_(UniqueNumber(), heartbeat_timeout, MonotonicNow()), ticker_([this] {
        while (!stopping_.Await(kTick)) {
          Apply([](Membership& membership, absl::Time now) { membership.Tick(now); });
        }
      }) {}

LighthouseService::~LighthouseService() {
  Stop();
  ticker_.join();
}

void LighthouseService::Stop() {
  const Lock lock(mu_);
  stopping_.Raise();
  changed_.notify_all();
}

void LighthouseService::Collect(Metrics& metrics) {
  const Lock lock(mu_);
  const v1::View view = membership_.View();
  metrics.Add("regatta_lighthouse_members", "Live members.", view.members_size());
  for (const v1::Quorum& quorum : view.quorums()) {
    metrics.Add("regatta_quorum_size", "Live members of a job.", quorum.members_size(),
                {{"job_id", quorum.job_id()}});
  }
}

grpc::Status LighthouseService::Heartbeat(
    grpc::ServerContext* /*context*/,
    grpc::ServerReaderWriter<v1::HeartbeatResponse, v1::HeartbeatRequest>* stream) {
  v1::HeartbeatResponse response;
  uint64_t number = 0;
  {
    const Lock lock(mu_);
    number = ++streams_;
    *response.mutable_heartbeat_timeout() = ToProto(membership_.timeout());
  }
  v1::HeartbeatRequest request;
  std::string id;
  absl::Status status;
  while (stream->Read(&request)) {
    if (id.empty()) id = request.member().id();
    Apply([&](Membership& membership, absl::Time now) {
      status = id == request.member().id()
                   ? membership.Heartbeat(request.member(), number, now)
                   : absl::InvalidArgumentError("a stream carries the heartbeats of one id.");
    });
    if (!status.ok() || !stream->Write(response)) break;
  }
  Apply([&](Membership& membership, absl::Time now) { membership.Disconnect(id, number, now); });
  return ToGrpc(status);
}

grpc::Status LighthouseService::WatchView(grpc::ServerContext* /*context*/,
                                          const v1::WatchViewRequest* /*request*/,
                                          grpc::ServerWriter<v1::WatchViewResponse>* writer) {
  v1::WatchViewResponse response;
  uint64_t sent = 0;
  do {
    Lock lock(mu_);
    if (membership_.revision() == sent && !stopping_.raised()) lock.Wait(changed_, kViewPeriod);
    if (stopping_.raised()) break;
    sent = membership_.revision();
    *response.mutable_view() = membership_.View();
  } while (writer->Write(response) && !stopping_.Await(kViewSpacing));
  return {grpc::StatusCode::UNAVAILABLE, "the lighthouse is stopping."};
}

}  // namespace regatta
