#include "worker/launch/checkpoint_migration.h"

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/json/document.h"
#include "common/results/results.h"
#include "common/results/results_folder.h"
#include "google/protobuf/util/json_util.h"
#include "storage/checkpoint_store.h"
#include "worker/launch/checkpoint_record.h"

namespace regatta {
namespace {

using LinesByRound = std::map<uint64_t, v1::RoundMetrics>;

absl::Status NewerFolder(const Path& folder) {
  return absl::InvalidArgumentError("a newer Regatta wrote " + folder.string() +
                                    ". Upgrade this one.");
}

// The log has null for a figure that is not finite, which Protobuf would read as zero.
void RestoreNans(Json& json, bool all_are_figures = false) {
  if (!json.is_structured()) return;
  for (const auto& [key, value] : json.items()) {
    if (value.is_null() && (all_are_figures || key.ends_with("loss"))) value = "NaN";
    RestoreNans(value, key.ends_with("metrics"));
  }
}

bool ParseLogLine(const std::string& text, v1::RoundMetrics& line) {
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return false;
  RestoreNans(json);
  return google::protobuf::util::JsonStringToMessage(json.dump(), &line).ok();
}

// Whatever follows the latest record's share of the log is of a checkpoint that was never finished.
absl::StatusOr<LinesByRound> ReadOldLog(const Path& path, const LaunchRecord& latest) {
  std::ifstream log(path);
  if (!log && errno != ENOENT) return FileError(errno, "read", path);
  LinesByRound lines;
  uint64_t bytes = 0;
  bool whole = true;
  for (std::string text; bytes < latest.log_bytes() && std::getline(log, text);) {
    bytes += text.size() + 1;
    if (v1::RoundMetrics line; ParseLogLine(text, line)) {
      lines.emplace(line.round(), line);
    } else {
      whole = false;
    }
  }
  if (log.bad()) return FileError(EIO, "read", path);
  if (!whole || bytes < latest.log_bytes())
    std::cerr << "warning: some metrics before round " << RoundOf(latest) << " are lost.\n";
  return lines;
}

// The lines of metrics after round `after`, ending with the line of the record's round.
std::vector<v1::RoundMetrics> LinesUpTo(const LaunchRecord& record, uint64_t after,
                                        const LinesByRound& log) {
  const uint64_t round = RoundOf(record);
  LinesByRound lines(log.upper_bound(after), log.upper_bound(round));
  for (const v1::RoundMetrics& line : record.tracker().lines()) {
    // Either the log's line or the record's may have been written before the round was evaluated.
    if (line.round() > after && (line.has_eval() || !lines.contains(line.round())))
      lines[line.round()] = line;
  }
  lines[round].set_round(round);
  const auto values = std::views::values(lines);
  return {values.begin(), values.end()};
}

// `Tally` is a line of metrics, or one of a line's updates.
template <typename Tally>
void SubtractSamples(const Tally& part, Tally& whole) {
  const double loss_sum = (whole.train_loss() * static_cast<double>(whole.samples())) -
                          (part.train_loss() * static_cast<double>(part.samples()));
  whole.set_samples(whole.samples() - part.samples());
  whole.set_train_loss(whole.samples() == 0 ? 0 : loss_sum / static_cast<double>(whole.samples()));
}

// Leaves in `line` only the steps after those of `start`, which is an earlier state of the same
// line.
void SubtractStart(const v1::RoundMetrics& start, v1::RoundMetrics& line) {
  SubtractSamples(start, line);
  line.set_seconds(line.seconds() - start.seconds());
  for (v1::UpdateMetrics& update : *line.mutable_updates()) {
    const auto part =
        std::ranges::find(start.updates(), update.worker(), &v1::UpdateMetrics::worker);
    if (part == start.updates().end()) continue;
    SubtractSamples(*part, update);
    update.set_bytes_sent(update.bytes_sent() - part->bytes_sent());
  }
  auto& ranges = *line.mutable_ranges();
  for (uint64_t left = start.samples(); left > 0 && !ranges.empty();) {
    const uint64_t taken = std::min(left, ranges[0].end() - ranges[0].begin());
    left -= taken;
    ranges[0].set_begin(ranges[0].begin() + taken);
    if (ranges[0].begin() == ranges[0].end()) ranges.erase(ranges.begin());
  }
}

// In format 1, a checkpoint could fall within a line of metrics, and the next launch went on with
// that line. In the catalog every checkpoint ends a line, so such a line is cut in two.
void CutOpenLine(const LaunchRecord& before, const LaunchRecord& record,
                 std::vector<v1::RoundMetrics>& lines) {
  if (!before.tracker().line_open() || before.tracker().lines().empty()) return;
  const v1::RoundMetrics& start = *before.tracker().lines().rbegin();
  uint64_t samples = before.tracker().progress().samples();
  for (const v1::RoundMetrics& line : lines) samples += line.samples();
  // The rest of that line may have been lost with the log.
  if (samples == record.tracker().progress().samples() + start.samples())
    SubtractStart(start, lines.front());
}

// `records` are of format 1, newest first. A checkpoint with damaged tensors gets its row too, and
// is passed over like any other when a launch goes on.
absl::Status ImportRecords(const Path& folder, const std::vector<LaunchRecord>& records,
                           Catalog& catalog) {
  ASSIGN_OR_RETURN(const LinesByRound log, ReadOldLog(folder / kMetricsFile, records.front()));
  const LaunchRecord* before = &LaunchRecord::default_instance();
  for (const LaunchRecord& record : std::views::reverse(records)) {
    std::vector<v1::RoundMetrics> lines = LinesUpTo(record, RoundOf(*before), log);
    CutOpenLine(*before, record, lines);
    const v1::RoundMetrics last = std::move(lines.back());
    lines.pop_back();
    RETURN_IF_ERROR(catalog.AddRound(kLaunchJobId, ProgressOf(record), last, lines));
    before = &record;
  }
  return absl::OkStatus();
}

struct FoundRecords {
  // The records of format 1, newest first.
  std::vector<LaunchRecord> old;
  bool any_current = false;
  // A warning for each record that cannot be read.
  std::string warnings;
};

absl::StatusOr<FoundRecords> FindRecords(const Path& folder) {
  FoundRecords found;
  for (const auto& [round, path] : RoundFiles(folder, kRecordExtension)) {
    absl::StatusOr<LaunchRecord> record = ReadLaunchRecord(folder, round);
    if (absl::IsDataLoss(record.status())) {
      absl::StrAppend(&found.warnings, "warning: passing over round ", round, ": ",
                      record.status().message(), "\n");
      continue;
    }
    RETURN_IF_ERROR(record.status());
    if (record->format() > kLaunchFormat) return NewerFolder(folder);
    if (record->format() == kLaunchFormat) {
      found.any_current = true;
    } else {
      found.old.push_back(*std::move(record));
    }
  }
  std::ranges::reverse(found.old);
  return found;
}

absl::StatusOr<std::unique_ptr<Catalog>> OpenOrMakeCatalog(const Path& folder, bool must_exist) {
  const Path path = folder / kLaunchCatalog;
  const std::string remedy =
      absl::StrCat(". Put a copy of it back, or remove ", folder.string(), " to start afresh.");
  absl::StatusOr<std::unique_ptr<Catalog>> catalog = Catalog::Open(path, Database::Locks::kNone);
  if (absl::IsFailedPrecondition(catalog.status())) return NewerFolder(folder);
  if (absl::IsInternal(catalog.status()))
    return absl::InternalError(absl::StrCat(catalog.status().message(), remedy));
  RETURN_IF_ERROR(catalog.status());
  ASSIGN_OR_RETURN(const std::vector<Catalog::StoredJob> jobs, (*catalog)->LoadJobs());
  if (!jobs.empty()) return catalog;
  if (must_exist) {
    return absl::FailedPreconditionError(
        absl::StrCat(path.string(), ", which lists the checkpoints, is missing or empty", remedy));
  }
  JobRecord job;
  job.set_id(kLaunchJobId);
  RETURN_IF_ERROR((*catalog)->InsertJob(job));
  RETURN_IF_ERROR(Sync(folder));
  return catalog;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Catalog>> OpenLaunchCatalog(const Path& folder) {
  ASSIGN_OR_RETURN(const FoundRecords found, FindRecords(folder));
  const bool imports = !found.old.empty() && !found.any_current;
  if (imports || !Exists(folder / kLaunchCatalog)) std::cerr << found.warnings;
  if (imports) RemoveLaunchCatalog(folder);
  ASSIGN_OR_RETURN(std::unique_ptr<Catalog> catalog, OpenOrMakeCatalog(folder, found.any_current));
  if (imports) RETURN_IF_ERROR(ImportRecords(folder, found.old, *catalog));
  for (const LaunchRecord& record : found.old) RETURN_IF_ERROR(WriteLaunchRecord(folder, record));
  if (imports || found.any_current) Discard(folder / kMetricsFile);
  return catalog;
}

}  // namespace regatta
