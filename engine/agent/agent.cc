#include "engine/agent/agent.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/traits.h"
#include "google/protobuf/util/message_differencer.h"

namespace regatta {
namespace {

// A new token may reach a worker a moment before it reaches the servers.
constexpr absl::Duration kTokenPatience = absl::Seconds(2);

}  // namespace

std::optional<Agent::Change> Agent::Follow(const v1::AttendResponse& response) {
  heartbeat_timeout_ = FromProto(response.heartbeat_timeout());
  const v1::Assignment& next = response.assignment();
  if (!response.has_assignment() ||
      google::protobuf::util::MessageDifferencer::Equals(next, assignment_)) {
    return std::nullopt;
  }
  Change change;
  change.job = next.job_id() != assignment_.job_id();
  // A worker that is sent away may be back in time to use its snapshot, as may a paused job.
  change.files = change.job && (!next.job_id().empty() || !(next.dismissed() || next.pausing()));
  // A generation that the job does not list was stopped, or is later than a restored backup.
  change.trainer = change.job || std::ranges::count(next.generation_ids(), generation_id_) == 0;
  if (next.has_task()) {
    generation_id_ = next.task().ref().generation_id();
    last_replica_task_ = next.task().has_replicate() ? next.task().ref() : v1::TaskRef();
  }
  assignment_ = next;
  return change;
}

bool Agent::HasWork() const {
  return assignment_.has_task() && !SameTask(assignment_.task().ref(), failed_task_);
}

v1::Member Agent::Claim() const {
  v1::Member member;
  member.set_id(self_.id());
  member.set_incarnation(self_.incarnation());
  if (assignment_.job_id().empty()) return member;
  v1::JobClaim& claim = *member.mutable_claim();
  claim.set_job_id(assignment_.job_id());
  claim.set_generation(assignment_.generation());
  claim.set_key(assignment_.quorum_key());
  if (!assignment_.generation_ids().empty())
    claim.set_generation_id(*assignment_.generation_ids().rbegin());
  claim.set_min_members(assignment_.job().workers().min());
  return member;
}

const v1::TaskRef& Agent::TaskInHand() const {
  return assignment_.has_task() ? assignment_.task().ref() : last_replica_task_;
}

bool Agent::NoteFailure(const v1::TaskFailure& failure) {
  // The failure of an earlier task is reported too, since it may be why there is a new task.
  if (failure.ref().job_id().empty() || SameTask(failure.ref(), failed_task_)) return false;
  failed_task_ = failure.ref();
  return true;
}

bool Agent::Abandoned(bool has_coordinator, bool has_lighthouse, absl::Time now) {
  // A mesh trains on without the coordinator, for as long as it has its lighthouse.
  const bool in_touch = has_coordinator || (assignment_.task().has_replicate() && has_lighthouse);
  cut_off_since_ = in_touch ? absl::InfiniteFuture() : std::min(cut_off_since_, now);
  return now - cut_off_since_ >= FromProto(assignment_.job().timeouts().stall());
}

absl::Status Agent::CheckStanding(absl::Status standing, absl::Time heard_at,
                                  const absl::Status& refusal, absl::Time now) {
  was_accepted_ |= standing.ok();
  if (!refusal.ok()) {
    standing = Prefixed("the coordinator refuses this worker", refusal);
  } else if (!absl::IsAlreadyExists(standing)) {
    standing = Prefixed("the lighthouse refuses this worker", standing);
  }
  // Once the worker has been accepted, it waits for a new token as it would wait for a server.
  const bool barred =
      absl::IsPermissionDenied(standing) || (absl::IsUnauthenticated(standing) && !was_accepted_);
  if (!barred && !absl::IsAlreadyExists(standing)) {
    refused_since_ = absl::InfiniteFuture();
    return absl::OkStatus();
  }
  // The holder of our id may be our own predecessor, which the lighthouse has yet to give up on.
  // After a silence, in which either of us may have been frozen, it gets a full timeout again.
  const absl::Time refused_at = barred ? now : heard_at;
  const absl::Duration silence = refused_at - std::exchange(last_refused_, refused_at);
  if (!barred && silence > std::max(heartbeat_timeout_ / 2, absl::Seconds(1)))
    refused_since_ = refused_at;
  refused_since_ = std::min(refused_since_, refused_at);
  const absl::Duration patience = barred ? kTokenPatience : heartbeat_timeout_ + absl::Seconds(1);
  const bool final = was_accepted_ || refused_at - refused_since_ > patience;
  return final ? standing : absl::OkStatus();
}

absl::Duration Agent::AskToLeave(absl::Time now) {
  leave_by_ = leave_by_ ? now : now + settings_.grace;
  return *leave_by_ - now;
}

std::string_view Agent::ReasonToExit(bool has_coordinator, absl::Time now) {
  if (assignment_.dismissed()) return "the coordinator has let it go";
  if (leave_by_ && !HasWork()) return "it has drained";
  if (leave_by_ && now >= *leave_by_) return "the grace period is over";
  const bool idle = assignment_.job_id().empty() || !has_coordinator;
  idle_since_ = idle ? std::min(idle_since_, now) : absl::InfiniteFuture();
  return now - idle_since_ >= settings_.exit_when_idle ? "it has been idle for long enough" : "";
}

}  // namespace regatta
