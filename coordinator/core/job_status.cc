// The part of Job that tells users how it is doing.
#include <algorithm>
#include <cmath>

#include "common/base/text.h"
#include "coordinator/core/job.h"
#include "coordinator/core/ledger.h"

namespace regatta {

std::string_view Job::Phase(const v1::Quorum& quorum) const {
  if (!running()) return "";
  if (!shortage_.empty()) return "waiting";
  if (storing_ && !term_) return "storing";
  if (!Quorate(quorum)) return "waiting";
  if (stage_ == nullptr || !progress_) return "loading";
  if (unscored_) return "scoring";
  if (finishing()) return "finishing";
  return progress_->evaluation_due() && !term_ ? "evaluating" : "training";
}

void Job::Account(const v1::Quorum& quorum, absl::Time now) {
  if (!phase_.empty()) phase_times_[phase_] += now - accounted_;
  phase_ = Phase(quorum);
  accounted_ = now;
}

v1::JobStatus Job::Status(const v1::Quorum& quorum) const {
  v1::JobStatus status;
  status.set_id(id());
  status.set_owner(record_.owner());
  *status.mutable_evaluation_withheld() = record_.evaluation_withheld();
  status.set_name(spec().name());
  status.set_state(record_.state());
  status.set_reason(record_.reason());
  status.set_total_rounds(TotalRounds(spec()));
  if (IsScript(spec())) status.set_train_loss(NAN);
  status.set_priority(spec().priority());
  status.set_generation(record_.generation());
  *status.mutable_submit_time() = record_.submit_time();
  *status.mutable_rejected_updates() = record_.rejected_updates();
  const std::optional<Progress>& latest = live_ ? live_ : progress_;
  if (latest) DescribeProgress(spec(), *latest, status);
  status.set_checkpoint_round(progress_ ? progress_->checkpoint_round() : 0);
  if (progress_ && progress_->has_checkpoint_time())
    *status.mutable_last_checkpoint_time() = progress_->checkpoint_time();
  for (const auto& [phase, time] : phase_times_)
    (*status.mutable_phase_seconds())[phase] = absl::ToDoubleSeconds(time);
  const std::vector<v1::JobWorker> workers = crew_.Report(latest);
  status.mutable_workers()->Assign(workers.begin(), workers.end());
  if (!running()) return status;
  *status.mutable_quorum() = quorum;
  const auto resting = [](const auto& entry) { return entry.second.resting(); };
  if (room_ > 0) {
    status.set_state(v1::JOB_STATE_PAUSED);
    status.set_reason(shortage_);
    status.set_waiting_for(FormatBytes(room_) + " of free space in the state folder");
  } else if (stopping()) {
    status.set_waiting_for("its replicas to store a checkpoint, before it stops");
  } else if (restore_at_ != absl::InfiniteFuture()) {
    status.set_waiting_for(shortage_.empty() ? "the state folder to be tried again"
                                             : "an end to this: " + shortage_);
  } else if (!Quorate(quorum)) {
    status.set_waiting_for("the lighthouse to confirm the quorum");
  } else if (quiet() && !term_ && std::ranges::any_of(crew_.members(), resting)) {
    status.set_waiting_for("a failed task to be tried again");
  } else if (quiet() && !term_) {
    status.set_waiting_for(stage_ != nullptr ? "a lost worker to come back and finish its task"
                                             : "the coordinator to restart");
  }
  return status;
}

}  // namespace regatta
