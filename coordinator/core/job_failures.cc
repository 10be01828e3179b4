// The part of Job that decides what follows when a worker, a task or the disk fails.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/deal.h"
#include "common/job/traits.h"
#include "coordinator/core/job.h"

namespace regatta {
namespace {

constexpr size_t kMaxBarred = 1000;
constexpr absl::Duration kFirstBar = absl::Seconds(30);
// The second try comes at once, as a trainer that was killed needs no more. The third waits.
constexpr absl::Duration kRestBeforeLastTry = absl::Seconds(2);
// A shortage is waited out for 1, 2, 4, 8 and 16 s, unless `timeouts.stall` is shorter.
constexpr int kMostShortages = 5;
// A job that kills whole workers, as running out of memory in a container does, must end too.
constexpr absl::Duration kEarlyInTask = absl::Minutes(5);
constexpr uint32_t kFewestFatalLosses = 10;
// Beyond the round's files, for the database and so that a job does not flap.
constexpr uint64_t kSpareRoom = 1 << 20;

}  // namespace

void Job::Unseat(uint32_t slot, std::string_view why, absl::Time now, std::string_view actor) {
  const Member& member = crew_.members().at(slot);
  if (member.task && !member.task->has_describe()) stage_->Lose(member, now);
  Note("left", member.id, why, actor);
  if (member.task && !member.draining && now - member.task_start < kEarlyInTask)
    lost_.insert(member.incarnation);
  crew_.Unseat(slot);
}

void Job::Observe(uint32_t slot, const v1::Member& pulse) {
  Member& member = crew_.members().at(slot);
  member.claimed_generation = pulse.claim().job_id() == id() ? pulse.claim().generation() : 0;
  const bool working =
      member.task && (pulse.phase() == "training" || pulse.phase() == "evaluating");
  // A round may take hours, and the job advances meanwhile.
  if (working && pulse.progress() > furthest_in_task_[slot]) {
    furthest_in_task_[slot] = pulse.progress();
    lost_.clear();
  }
}

void Job::NoteAdvance() {
  lost_.clear();
  furthest_in_task_.clear();
}

// One lost worker says nothing about the job, so this limit is wider than for failed tasks.
void Job::CheckLosses() {
  if (lost_.size() < std::max(kFewestFatalLosses, kMaxTries * SeatsOf(spec()))) return;
  Stop(v1::JOB_STATE_FAILED,
       absl::StrCat(lost_.size(),
                    " workers in a row were lost soon after starting a task, while no worker got "
                    "any further. If they ran out of memory, lower micro_batch_size or use fsdp."));
}

bool Job::WaitOutShortage(Member& member, const std::string& error) {
  const absl::Duration rest = absl::Seconds(1 << member.shortages);
  if (member.shortages == kMostShortages || 2 * rest > FromProto(spec().timeouts().stall()))
    return false;
  ++member.shortages;
  member.rest = rest;
  if (member.task && !member.task->has_describe()) stage_->Lose(member, member.task_start);
  member.task.reset();
  crew_.NoteError(member.id, error);
  Note("retrying", member.id, absl::StrCat("in ", absl::FormatDuration(rest), ": ", error));
  return true;
}

void Job::OnFailure(const v1::TaskFailure& failure) {
  if (Member* member = HolderOf(failure.ref())) {
    const std::string error = Printable(failure.error());
    if (HasOwners(spec()) && (IsPersonalized(spec()) || IsScript(spec())) &&
        !failure.intact_states().empty()) {
      IntactStates intact{member->slot,
                          {failure.intact_states().begin(), failure.intact_states().end()}};
      // The state that a script begins with cannot be lost.
      if (IsScript(spec())) intact.names.push_back(0);
      intact_ = std::move(intact);
      Restart(absl::StrCat("worker ", member->id, ": ", error));
    } else if (!failure.transient() || !WaitOutShortage(*member, error)) {
      Fail(*member, error, failure.permanent());
    }
    return;
  }
  for (auto& [slot, member] : crew_.members()) {
    if (!SameTask(member.overtaken, failure.ref())) continue;
    member.overtaken.Clear();
    Strike(member, Printable(failure.error()), failure.permanent(), 0);
    return;
  }
}

// Whether the fault seems to be this worker's rather than the job's.
bool Job::CanSpare(const Member& member, bool permanent) const {
  const bool others_work = std::ranges::any_of(crew_.members(), [&](const auto& entry) {
    return entry.first != member.slot && entry.second.strikes == 0;
  });
  const bool enough_remain = crew_.size() > spec().workers().min();
  if (!permanent) return others_work && enough_remain;
  // Bad data on a first member is the job's fault. On a later one, it ends the job only if the job
  // needs that very worker.
  const bool replaceable = owners_.empty() || owners_[member.slot].empty();
  return others_work && progress_.has_value() && (enough_remain || replaceable);
}

void Job::Fail(Member& member, const std::string& error, bool permanent) {
  const bool holds_piece = member.task && !member.task->has_describe();
  const int piece_failures = holds_piece ? stage_->Fail(member) : 0;
  member.task.reset();
  Strike(member, error, permanent, piece_failures);
}

void Job::Strike(Member& member, const std::string& error, bool permanent, int piece_failures) {
  crew_.NoteError(member.id, error);
  Note("task_failed", member.id, error);
  const bool out = ++member.strikes >= kMaxTries || permanent;
  if (member.strikes == kMaxTries - 1) member.rest = kRestBeforeLastTry;
  if (out && CanSpare(member, permanent)) {
    if (barred_.size() >= kMaxBarred) barred_.erase(barred_.begin());
    barred_[member.incarnation] = error;
    if (IsMesh(spec()) && !permanent) {
      if (passing_bars_.size() >= kMaxBarred) passing_bars_.erase(passing_bars_.begin());
      Bar& bar = passing_bars_[member.incarnation];
      bar = {std::max(kFirstBar, 2 * bar.length), std::nullopt};
    }
    Note("left", member.id, "it was dropped from the job");
    crew_.Unseat(member.slot);
  } else if (out || piece_failures >= kMaxTries) {
    Stop(v1::JOB_STATE_FAILED, absl::StrCat(permanent ? "" : "three tries failed, the last on ",
                                            "worker ", member.id, ": ", error));
  }
}

void Job::EndWaits(absl::Time now) {
  for (auto& [slot, member] : crew_.members()) {
    if (!member.resting()) continue;
    member.rest_ends = member.rest_ends.value_or(now + member.rest);
    if (now < *member.rest_ends) continue;
    member.rest = absl::ZeroDuration();
    member.rest_ends.reset();
  }
  for (auto& [incarnation, bar] : passing_bars_) {
    const absl::Time until = bar.until.value_or(now + bar.length);
    bar.until = now < until ? until : absl::InfiniteFuture();
    if (now >= until) barred_.erase(incarnation);
  }
}

void Job::OnDiskError(uint64_t generation, const absl::Status& error, uint64_t refused_bytes,
                      absl::Time now) {
  if (!running() || generation != record_.generation()) return;
  if (absl::IsResourceExhausted(error)) {
    if (room_ == 0) {
      // Each worker's upload, and the model that they make, with up to three times as much state.
      const uint64_t file_bytes = std::max(refused_bytes, progress_ ? progress_->file_bytes() : 0);
      const uint64_t merged = OuterOptimizerOf(spec()) != nullptr ? 4 : 1;
      // A personalized round is as large as all its uploads together.
      const uint64_t uploads = IsPersonalized(spec()) ? 1 : ShardsPerRound(spec());
      // A round's file has the states of all a script's shards, and an upload only one of them.
      const uint64_t upload_bytes =
          HubKeepsShardStates(spec()) && refused_bytes > 0 ? refused_bytes : file_bytes;
      room_ =
          (IsMesh(spec()) ? file_bytes : uploads * upload_bytes + merged * file_bytes) + kSpareRoom;
      // What a script writes for the results is stored as it arrives.
      if (finishing()) room_ = refused_bytes + kSpareRoom;
      shortage_ = absl::StrCat("the coordinator's disk is full (", error.message(), ")");
      NextGeneration();
      Note("paused", "", shortage_);
    }
    restore_at_ = now + kRetryPeriod;
  } else if (absl::IsUnavailable(error)) {
    shortage_ =
        absl::StrCat("the coordinator is short of open files or memory (", error.message(), ")");
    Restart(shortage_);
    restore_at_ = now + disk_backoff_.Next();
  } else if (absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error) ||
             ++disk_failures_ >= kMaxTries) {
    Stop(v1::JOB_STATE_FAILED, error.message());
  } else {
    Restart(error.message());
    // A damaged file does not mend by waiting.
    if (!absl::IsDataLoss(error)) restore_at_ = now + disk_backoff_.Next();
  }
}

}  // namespace regatta
