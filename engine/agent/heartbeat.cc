#include "engine/agent/heartbeat.h"

#include "common/base/log.h"
#include "common/base/time.h"

namespace regatta {

Heartbeat::Heartbeat(std::string address, v1::Member member)
    : address_(std::move(address)), member_(std::move(member)), thread_([this] { Run(); }) {}

Heartbeat::~Heartbeat() {
  canceller_.Cancel();
  {
    const Lock lock(mu_);
    urgent_ = true;
    hurry_.WakeOne();
  }
  thread_.join();
}

void Heartbeat::Update(const v1::Member& member) {
  const Lock lock(mu_);
  if (member.claim().SerializeAsString() != member_.claim().SerializeAsString()) {
    urgent_ = true;
    hurry_.WakeOne();
  }
  member_ = member;
}

absl::Status Heartbeat::standing() const {
  const Lock lock(mu_);
  return standing_;
}

absl::Time Heartbeat::heard_at() const {
  const Lock lock(mu_);
  return heard_at_;
}

void Heartbeat::SetStanding(const absl::Status& standing) {
  const Lock lock(mu_);
  if (standing.code() != standing_.code() && !canceller_.cancelled()) {
    WriteLog(standing.ok() ? Severity::kInfo : Severity::kWarning,
             absl::StrCat("lighthouse ", address_, ": ",
                          standing.ok() ? "alive" : ExplainFailure(standing)));
  }
  standing_ = standing;
  heard_at_ = MonotonicNow();
}

absl::Status Heartbeat::Beat(v1::LighthouseService::Stub& stub) {
  Canceller::Call call(canceller_);
  const auto stream = stub.Heartbeat(call.context());
  v1::HeartbeatRequest request;
  v1::HeartbeatResponse response;
  for (absl::Duration period;;) {
    {
      Lock lock(mu_);
      if (!urgent_) lock.Wait(hurry_, period);
      urgent_ = false;
      *request.mutable_member() = member_;
    }
    if (!stream->Write(request) || !stream->Read(&response)) break;
    SetStanding(absl::OkStatus());
    period = FromProto(response.period());
  }
  const absl::Status status = FromGrpc(stream->Finish());
  return status.ok() ? absl::UnavailableError("it closed the stream") : status;
}

void Heartbeat::Run() {
  const auto stub = v1::LighthouseService::NewStub(Dial(address_));
  do {
    SetStanding(Beat(*stub));
  } while (canceller_.Pause(kRetryPause));
}

}  // namespace regatta
