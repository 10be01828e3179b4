#include "engine/site/site_log.h"

#include <fstream>

#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"

namespace regatta {
namespace {

// The file is opened for each line, so that its owner may move it away at any time.
absl::Status AppendLine(const Path& path, const v1::Assignment& assignment, std::string_view event,
                        const Json& details) {
  if (path.empty()) return absl::OkStatus();
  Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
               {"event", event},
               {"job", assignment.job_id()},
               {"owner", assignment.owner()}};
  line.update(details);
  std::ofstream file(path, std::ios::app);
  file << PrintDocument(line) + "\n" << std::flush;
  if (file) return absl::OkStatus();
  return absl::FailedPreconditionError("the site cannot write its log, and so sends nothing.");
}

}  // namespace

absl::Status SiteLog::Accepted(const v1::Assignment& assignment, std::string_view digest) const {
  Json details = {{"settings", JsonOf(assignment.job(), JsonStyle::kSettings)}};
  if (!digest.empty()) details["code"] = digest;
  return AppendLine(path_, assignment, "accepted", details);
}

absl::Status SiteLog::Refused(const v1::Assignment& assignment, std::string_view rule) const {
  return AppendLine(path_, assignment, "refused", {{"rule", rule}});
}

absl::Status SiteLog::Spends(const v1::Assignment& assignment, double epsilon) const {
  return AppendLine(path_, assignment, "spends", {{"epsilon_of_all_jobs", epsilon}});
}

absl::Status SiteLog::JoinsMesh(const v1::Assignment& assignment) const {
  return AppendLine(path_, assignment, "joined_mesh", Json::object());
}

absl::Status SiteLog::Sent(const v1::Assignment& assignment, const v1::TaskResult& result,
                           const Layout& tensors) const {
  if (path_.empty()) return absl::OkStatus();
  const v1::Task& task = assignment.task();
  v1::TaskResult clear = result;
  clear.clear_ref();
  clear.clear_sum();
  clear.clear_predictions();
  Json details = {{"task", task.has_sum() ? KindOf(task.sum()) : KindOf(task)}};
  if (task.has_train()) details["round"] = task.train().round();
  if (task.has_evaluate()) details["round"] = task.evaluate().round();
  details["in_the_clear"] = JsonOf(clear, JsonStyle::kSettings);
  if (!result.predictions().empty()) details["predictions"] = result.predictions_size();
  details["tensor_bytes"] = TotalBytes(tensors);
  details["masked"] = task.sum().has_send();
  if (task.sum().has_reveal()) {
    const auto& survivors = task.sum().reveal().survivors();
    details["survivors"] = std::vector(survivors.begin(), survivors.end());
  }
  return AppendLine(path_, assignment, "sent", details);
}

absl::Status SiteLog::Failed(const v1::Assignment& assignment, std::string_view error) const {
  return AppendLine(path_, assignment, "failed", {{"error", error}});
}

}  // namespace regatta
