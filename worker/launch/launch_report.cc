#include "worker/launch/launch_report.h"

#include "absl/strings/str_cat.h"
#include "common/base/file.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "common/json/document.h"

namespace regatta {

v1::JobStatus StatusOfLaunch(const Plan& plan, const internal::LaunchRecord& record,
                             const std::vector<std::string>& devices) {
  const v1::MeshProgress& progress = record.tracker().progress();
  const v1::JobSpec& running = plan.job();
  v1::JobStatus status;
  status.set_id(Slug(running.name()));
  status.set_name(running.name());
  status.set_priority(running.priority());
  status.set_generation(progress.version().generation());
  status.set_round(progress.round());
  status.set_checkpoint_round(progress.round());
  DescribeLength(plan, status);
  const uint64_t length =
      TotalRounds(plan, {record.data().train_samples(), progress.round(), progress.samples()});
  status.set_total_rounds(EndsHere(running, progress) ? progress.round() : length);
  status.set_evaluations_without_gain(progress.evaluations_without_gain());
  status.set_stopped_early(IsOutOfPatience(running, progress) && progress.round() < length);
  status.set_samples(progress.samples());
  status.set_bytes_sent(progress.bytes_sent());
  status.set_train_seconds(progress.train_seconds());
  status.set_train_loss(progress.train_loss());
  *status.mutable_train_metrics() = progress.train_metrics();
  if (progress.has_commit_time()) *status.mutable_last_commit_time() = progress.commit_time();
  if (progress.has_eval()) *status.mutable_eval() = progress.eval();
  if (progress.has_best_eval()) *status.mutable_best_eval() = progress.best_eval();
  *status.mutable_workers() = progress.workers();
  for (size_t rank = 0; v1::JobWorker& worker : *status.mutable_workers()) {
    worker.set_phase("left");
    if (rank < devices.size()) worker.set_device(devices[rank++]);
  }
  return status;
}

std::string DescribeLaunchProgress(const Plan& plan, const ProgressTracker& tracker) {
  const v1::MeshProgress& progress = tracker.progress();
  const bool silent = RunsUserCode(plan.job()) && progress.train_metrics().empty();
  return absl::StrCat(
      plan.steps_together() ? "step " : "round ", progress.round(), " of ",
      TotalRounds(plan, tracker.counters()),
      silent ? ""
             : ": training " + DescribeTraining(progress.train_loss(), progress.train_metrics()),
      "\n");
}

std::string DescribeLaunchEvaluation(const v1::MeshProgress& progress) {
  if (!progress.has_eval() || progress.eval().round() != progress.round()) return "";
  return "evaluated " + DescribeEvaluation(progress.eval()) + "\n";
}

void LaunchProfile::Add(absl::Duration round, absl::Duration waited, uint64_t round_samples) {
  seconds.push_back(absl::ToDoubleSeconds(round));
  waiting_seconds.push_back(absl::ToDoubleSeconds(waited));
  samples.push_back(round_samples);
}

absl::Status LaunchProfile::Write(const internal::LaunchOrder& order, uint64_t peak_bytes) const {
  const Json json = {{"rank", order.place().rank()},
                     {"device", order.config().device().name()},
                     {"idle_memory_bytes", idle_bytes},
                     {"peak_memory_bytes", peak_bytes},
                     {"seconds", seconds},
                     {"waiting_seconds", waiting_seconds},
                     {"samples", samples}};
  RETURN_IF_ERROR(MakeFolders(order.profile()));
  return WriteWholeFile(
      Path(order.profile()) / absl::StrCat("rank-", order.place().rank(), ".json"),
      json.dump() + "\n");
}

}  // namespace regatta
