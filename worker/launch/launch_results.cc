#include "worker/launch/launch_results.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/job/evaluation.h"
#include "common/job/script_files.h"
#include "common/results/results.h"
#include "worker/launch/launch_report.h"

namespace regatta {
namespace {

// Puts the results of one checkpoint together in `staging`.
absl::Status StageCheckpoint(const LaunchEnd& end, const internal::LaunchRecord& record,
                             const Attachments& attachments, const Path& staging) {
  v1::DownloadHeader header;
  *header.mutable_status() = StatusOfLaunch(end.plan, record, end.devices);
  header.mutable_status()->set_state(v1::JOB_STATE_SUCCEEDED);
  *header.mutable_job() = end.order.job();
  *header.mutable_input_shape() = record.data().shape();
  header.set_classes(record.data().classes());
  *header.mutable_data() = record.data();
  RETURN_IF_ERROR(MakeFolders(staging));
  RETURN_IF_ERROR(end.folder.Export(record, staging));
  return CompleteResults(header, attachments, staging);
}

// Copies the script's files into the results. A failure is only a warning, as the model's results
// do not depend on those files, and they stay with the checkpoints either way.
void StageScriptFiles(const Path& from, const Path& to) {
  if (EntriesOf(from).empty()) return;
  absl::Status copied = ListOutputs(from).status();
  std::error_code error;
  if (copied.ok()) std::filesystem::copy(from, to, std::filesystem::copy_options::recursive, error);
  if (error) copied = FileError(error.value(), "copy", from);
  if (copied.ok()) return;
  Discard(to);
  std::cerr << absl::StrCat("warning: the script's files are only in ", from.string(), ": ",
                            copied.message(), "\n");
}

}  // namespace

std::string DataDigestOf(const internal::LaunchRecord& record) {
  return Sha256Hex(absl::StrCat(record.init_crc(), " ", record.data().SerializeAsString()));
}

absl::Status LaunchEnd::WritePaused(const internal::LaunchRecord& record,
                                    const std::string& reason) const {
  v1::JobStatus status = StatusOfLaunch(plan, record, devices);
  status.set_state(v1::JOB_STATE_PAUSED);
  status.set_reason(reason);
  std::cerr << absl::StrCat("Stopped at round ", status.round(), ", as ", reason,
                            ". The same command goes on from there.\n");
  return results.WriteSummaryAlone(status);
}

absl::Status LaunchEnd::CheckSound() const {
  v1::JobStatus status = StatusOfLaunch(plan, folder.latest(), devices);
  const std::string why = WhyUnsound(status.eval());
  if (why.empty()) return absl::OkStatus();
  status.set_state(v1::JOB_STATE_FAILED);
  status.set_reason(why);
  RETURN_IF_ERROR(results.WriteSummaryAlone(status));
  return absl::FailedPreconditionError(why);
}

absl::StatusOr<std::string> LaunchEnd::WriteResults(const Attachments& attachments) const {
  v1::JobStatus status = StatusOfLaunch(plan, folder.latest(), devices);
  ASSIGN_OR_RETURN(const Path staging, results.Stage());
  RETURN_IF_ERROR(StageCheckpoint(*this, folder.latest(), attachments, staging));
  if (const auto best = folder.Best();
      best && best->tracker().progress().round() < status.round()) {
    const absl::Status staged = StageCheckpoint(*this, *best, attachments, staging / kBestFolder);
    if (!absl::IsDataLoss(staged)) RETURN_IF_ERROR(staged);
    if (!staged.ok()) {
      Discard(staging / kBestFolder);
      std::cerr << absl::StrCat("warning: there is no best/ beside it: ", staged.message(), "\n");
    }
    *status.mutable_best_eval() = best->tracker().progress().eval();
  }
  StageScriptFiles(ScriptFolderOf(order), staging / kOutputFolder);
  RETURN_IF_ERROR(results.PublishStaged(DataDigestOf(folder.latest())));
  return DescribeResults(order.job(), status, order.out());
}

}  // namespace regatta
