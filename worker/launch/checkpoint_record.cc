#include "worker/launch/checkpoint_record.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/job/evaluation.h"
#include "common/results/results_folder.h"
#include "storage/checkpoint_store.h"

namespace regatta {
namespace {

constexpr size_t kMaxRecordBytes = 64 << 20;
constexpr size_t kCrcDigits = 8;

std::string Sealed(std::string_view bytes) {
  return absl::StrFormat("%08x%s", Crc32(bytes), bytes);
}

}  // namespace

absl::StatusOr<LaunchRecord> ReadLaunchRecord(const Path& folder, uint64_t round) {
  const Path path = RoundFile(folder, round, kRecordExtension);
  const absl::StatusOr<std::string> bytes = ReadWholeFile(path, kMaxRecordBytes);
  if (absl::IsNotFound(bytes.status())) return absl::DataLossError(path.string() + " is missing");
  RETURN_IF_ERROR(bytes.status());
  const std::string body = bytes->substr(std::min(kCrcDigits, bytes->size()));
  LaunchRecord record;
  if (Sealed(body) != *bytes || !record.ParseFromString(body) || RoundOf(record) != round)
    return absl::DataLossError(path.string() + " is damaged");
  return record;
}

std::vector<LaunchRecord> ReadLaunchRecords(const Path& folder) {
  std::vector<LaunchRecord> records;
  for (const auto& [round, path] : RoundFiles(folder, kRecordExtension)) {
    absl::StatusOr<LaunchRecord> record = ReadLaunchRecord(folder, round);
    if (record.ok()) records.push_back(*std::move(record));
  }
  std::ranges::reverse(records);
  return records;
}

absl::Status WriteLaunchRecord(const Path& folder, const LaunchRecord& record) {
  LaunchRecord stored;
  stored.set_format(kLaunchFormat);
  *stored.mutable_job() = record.job();
  *stored.mutable_data() = record.data();
  stored.set_init_crc(record.init_crc());
  stored.set_script_digest(record.script_digest());
  stored.mutable_tracker()->mutable_progress()->set_round(RoundOf(record));
  stored.mutable_tracker()->mutable_progress()->set_samples(record.tracker().progress().samples());
  const ScratchPath fresh(folder / kLaunchRecordScratch);
  RETURN_IF_ERROR(WriteWholeFile(fresh.path(), Sealed(stored.SerializeAsString())));
  return Publish(fresh.path(), RoundFile(folder, RoundOf(record), kRecordExtension));
}

Progress ProgressOf(const LaunchRecord& record) {
  const internal::TrackerState& tracker = record.tracker();
  Progress progress = WithMeshProgress({}, tracker.progress());
  progress.set_digest(record.digest());
  progress.set_checkpoint_round(progress.round());
  progress.set_unscheduled(IsUnscheduled(record.job(), tracker.progress()));
  if (tracker.evaluation_due()) progress.set_evaluation_due(true);
  if (tracker.has_schedule()) *progress.mutable_schedule() = tracker.schedule();
  return progress;
}

LaunchRecord WithProgress(LaunchRecord record, const Progress& stored) {
  record.set_format(kLaunchFormat);
  record.set_digest(stored.digest());
  internal::TrackerState& tracker = *record.mutable_tracker();
  tracker.Clear();
  *tracker.mutable_progress() = ToMeshProgress(stored);
  tracker.set_stored_round(stored.round());
  tracker.set_evaluation_due(stored.evaluation_due());
  if (stored.has_schedule()) *tracker.mutable_schedule() = stored.schedule();
  return record;
}

}  // namespace regatta
