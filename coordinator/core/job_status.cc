// What users see of a Job. Nothing here changes what the job does.

#include <algorithm>

#include "common/base/text.h"
#include "common/job/traits.h"
#include "coordinator/core/job.h"

namespace regatta {

std::string_view Job::Phase(const v1::Quorum& quorum) const {
  if (!running()) return "";
  if (!recovery_.shortage.empty()) return "waiting";
  if (journal_.storing() && !replicating()) return "storing";
  return Quorate(quorum) ? rounds().Phase() : "waiting";
}

void Job::Account(const v1::Quorum& quorum, absl::Time now) {
  PhaseTimes& times = phase_times_;
  if (!times.current.empty()) times.totals[times.current] += now - times.until;
  times.current = Phase(quorum);
  times.until = now;
}

std::string Job::WaitingFor(const v1::Quorum& quorum) const {
  if (recovery_.room > 0) return FormatBytes(recovery_.room) + " of free space in the state folder";
  if (stopping()) return "its replicas to store a checkpoint, before it stops";
  if (recovery_.at != absl::InfiniteFuture()) {
    return recovery_.shortage.empty() ? "the state folder to be tried again"
                                      : "an end to this: " + recovery_.shortage;
  }
  if (!Quorate(quorum)) return "the lighthouse to confirm the quorum";
  if (!quiet() || replicating()) return "";
  const auto resting = [](const auto& entry) { return entry.second.resting(); };
  if (std::ranges::any_of(roster_.members(), resting)) return "a failed task to be tried again";
  if (std::string sites = hub_.WaitingFor(); !sites.empty()) return sites;
  if (hub_.group() == nullptr) return "the coordinator to restart";
  return roster_.size() < SeatsOf(spec()) ? "a lost worker to come back and finish its task"
                                          : "its workers to take their next tasks";
}

double Job::RoundsInFlight() const {
  double least = 0;
  for (const auto& [slot, member] : roster_.members()) {
    if (!member.task || !member.task->has_train() || member.trained <= 0) continue;
    const v1::Task::Train& train = member.task->train();
    const double rounds = member.trained * static_cast<double>(train.round() - train.from_round());
    least = least == 0 ? rounds : std::min(least, rounds);
  }
  // Shards that queue for their workers say little about the round.
  return SeatsOf(spec()) < spec().workers().count() ? 0 : least;
}

v1::JobStatus Job::Status(const v1::Quorum& quorum) const {
  v1::JobStatus status;
  journal_.Describe(status);
  pace_.Describe(RoundsInFlight(), status);
  if (IsLanguageModel(spec()) && status.has_samples_per_second())
    status.set_tokens_per_second(status.samples_per_second() * LabelsPerSample(spec()));
  for (const auto& [phase, time] : phase_times_.totals)
    (*status.mutable_phase_seconds())[phase] = absl::ToDoubleSeconds(time);
  const std::vector<v1::JobWorker> workers = roster_.Report(journal_.latest());
  status.mutable_workers()->Assign(workers.begin(), workers.end());
  if (!running()) return status;
  *status.mutable_quorum() = quorum;
  status.set_waiting_for(WaitingFor(quorum));
  if (recovery_.room > 0) {
    status.set_state(v1::JOB_STATE_PAUSED);
    status.set_reason(recovery_.shortage);
  }
  return status;
}

}  // namespace regatta
