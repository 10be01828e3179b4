#include "worker/launch/checkpoint_folder.h"

#include <algorithm>
#include <iostream>
#include <limits>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/encoding.h"
#include "common/json/print_message.h"
#include "common/results/results.h"
#include "common/tensor/splice.h"
#include "storage/retention.h"
#include "worker/launch/checkpoint_migration.h"

namespace regatta {
namespace {

constexpr uint64_t kEveryRound = std::numeric_limits<uint64_t>::max();

absl::Status CopyModel(TensorReader& from, const Path& path) {
  const Layout model = Exported(from.layout());
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, model));
  for (size_t i = 0; i < model.size(); ++i) RETURN_IF_ERROR(CopyTensor(from, i, writer, i));
  return writer.Finish().status();
}

absl::Status CopyMetrics(Catalog& catalog, uint64_t last_round, const Path& path) {
  ASSIGN_OR_RETURN(File file, File::Create(path));
  uint64_t bytes = 0;
  uint64_t after = 0;
  while (true) {
    ASSIGN_OR_RETURN(const std::vector<v1::RoundMetrics> lines,
                     catalog.ReadMetrics(kLaunchJobId, after, last_round));
    if (lines.empty()) return absl::OkStatus();
    std::string text;
    for (const v1::RoundMetrics& line : lines) text += PrintMessage(line, JsonStyle::kReportLine);
    RETURN_IF_ERROR(file.WriteAt(bytes, text));
    bytes += text.size();
    after = lines.back().round();
  }
}

}  // namespace

absl::Status CheckpointFolder::CheckOwner(const internal::LaunchOrder& order) {
  absl::Status owned = ResultsFolder::CheckOwner(order.out(), ClaimantOf(order));
  if (owned.ok()) return owned;
  const std::vector<LaunchRecord> stored =
      ReadLaunchRecords(Path(order.out()) / kCheckpointsFolder);
  if (stored.empty()) return owned;
  const auto adding = [&](const std::string& what) {
    return absl::Status(owned.code(), absl::StrCat(owned.message(), " It has ", what, "."));
  };
  if (const std::string other = OrderDifference(stored[0], order); !other.empty())
    return adding("a different job's checkpoint (" + other + ")");
  const std::string past = DescribeOvershoot(stored[0], order.job());
  return past.empty() ? owned : adding("a checkpoint that has trained " + past);
}

absl::StatusOr<CheckpointFolder> CheckpointFolder::Open(const Path& out) {
  const Path folder = out / kCheckpointsFolder;
  if (!EntriesOf(folder).empty() && !Exists(folder / "lock") && !Exists(folder / kLaunchCatalog) &&
      RoundFiles(folder, kRecordExtension).empty()) {
    return absl::InvalidArgumentError(
        "--out: " + folder.string() +
        " holds files that Regatta did not write. Choose another folder.");
  }
  RETURN_IF_ERROR(MakePrivateFolders(folder));
  MakePrivate(folder);
  RETURN_IF_ERROR(WriteWholeFile(folder / "lock", ""));
  ASSIGN_OR_RETURN(std::unique_ptr<Catalog> catalog, OpenLaunchCatalog(folder));
  for (const char* scratch : {kLaunchTensorScratch, kLaunchRecordScratch})
    Discard(folder / scratch);
  return CheckpointFolder(folder, std::move(catalog));
}

bool CheckpointFolder::empty() const {
  if (catalog_ == nullptr) return true;
  const absl::StatusOr<std::vector<Progress>> rounds = store().Rounds();
  return rounds.ok() && rounds->empty();
}

absl::StatusOr<std::optional<LaunchRecord>> CheckpointFolder::LatestReadable() const {
  ASSIGN_OR_RETURN(const std::vector<Progress> rounds, store().Rounds());
  for (const Progress& round : rounds) {
    const absl::StatusOr<LaunchRecord> record = ReadLaunchRecord(folder_, round.round());
    if (record.ok()) return WithProgress(*record, round);
    if (!absl::IsDataLoss(record.status())) return record.status();
  }
  return std::nullopt;
}

std::optional<LaunchRecord> CheckpointFolder::Peek(const internal::LaunchOrder& order) const {
  std::optional<LaunchRecord> stored = LatestReadable().value_or(std::nullopt);
  if (stored && !OrderDifference(*stored, order).empty()) return std::nullopt;
  return stored;
}

absl::Status CheckpointFolder::OverwriteOrRefuse(const LaunchRecord& own, bool overwrite,
                                                 std::string_view holds) {
  // The data may already have been read by the older format of that checkpoint, which a new job
  // must not use.
  const bool old_rules = own.data().format() != kDataFormat;
  if (!overwrite || old_rules) {
    return absl::InvalidArgumentError(
        absl::StrCat("--out: ", folder_.string(), " holds ", holds, ". Choose another folder, or ",
                     old_rules ? "remove that one." : "add --overwrite."));
  }
  catalog_.reset();
  RemoveLaunchCheckpoints(folder_);
  ASSIGN_OR_RETURN(catalog_, OpenLaunchCatalog(folder_));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<CheckpointFolder::Checkpoint>> CheckpointFolder::Resume(
    const LaunchRecord& own, bool overwrite) {
  latest_.Clear();
  ASSIGN_OR_RETURN(const std::optional<LaunchRecord> newest, LatestReadable());
  if (const std::string other = newest ? LaunchDifference(*newest, own, overwrite) : "";
      !other.empty()) {
    RETURN_IF_ERROR(
        OverwriteOrRefuse(own, overwrite, "a different job's checkpoint (" + other + ")"));
    return std::nullopt;
  }
  const auto has_record = [&](const Progress& round) {
    return ReadLaunchRecord(folder_, round.round()).status();
  };
  ASSIGN_OR_RETURN(const CheckpointStore::Recovery recovery, store().FindIntact(has_record));
  for (const auto& [round, reason] : recovery.lost)
    std::cerr << "warning: passing over round " << round << ": " << reason << '\n';
  RETURN_IF_ERROR(store().RollBack(recovery));
  if (recovery.kept.empty()) return std::nullopt;

  const Progress progress = WithBestOf(recovery.kept);
  ASSIGN_OR_RETURN(LaunchRecord record, ReadLaunchRecord(folder_, progress.round()));
  record = WithProgress(std::move(record), progress);
  if (const std::string past = DescribeOvershoot(record, own.job()); !past.empty()) {
    RETURN_IF_ERROR(OverwriteOrRefuse(own, overwrite, "a checkpoint that has trained " + past));
    return std::nullopt;
  }
  store().Prune(std::max(record.job().checkpoint().keep(), own.job().checkpoint().keep()));
  // Files of later rounds are left for a person to look at, until a checkpoint takes their place.
  RemoveUnlisted(progress.round());
  ASSIGN_OR_RETURN(TensorReader tensors,
                   TensorReader::OpenStored(store().PathOf(progress.round()), progress.digest()));
  latest_ = record;
  return Checkpoint{std::move(record), std::move(tensors)};
}

absl::Status CheckpointFolder::Add(const LaunchRecord& record) {
  const uint64_t round = RoundOf(record);
  const uint64_t stored_round = RoundOf(latest_);
  if (round == stored_round) {
    Discard(Scratch());
    return AddEvaluation(record);
  }
  std::vector<v1::RoundMetrics> lines;
  for (const v1::RoundMetrics& line : record.tracker().lines()) {
    if (line.round() > stored_round) lines.push_back(line);
  }
  if (lines.empty() || lines.back().round() != round) {
    return absl::InternalError(
        absl::StrCat("the metrics after round ", stored_round, " do not end with round ", round));
  }
  const v1::RoundMetrics last = std::move(lines.back());
  lines.pop_back();
  ASSIGN_OR_RETURN(const TensorReader tensors, TensorReader::OpenStored(Scratch()));
  Progress progress = ProgressOf(record);
  progress.set_digest(tensors.digest());
  RemoveUnlisted(kEveryRound);
  RETURN_IF_ERROR(WriteLaunchRecord(folder_, record));
  ASSIGN_OR_RETURN(progress,
                   store().Add(Scratch(), progress, last, lines, record.job().checkpoint().keep()));
  latest_ = WithProgress(record, progress);
  RemoveUnlisted(round);
  return absl::OkStatus();
}

absl::Status CheckpointFolder::AddEvaluation(const LaunchRecord& record) {
  ASSIGN_OR_RETURN(const std::vector<Progress> rounds, store().Rounds());
  if (rounds.empty() || rounds[0].round() != RoundOf(record)) {
    return absl::InternalError(
        absl::StrCat("round ", RoundOf(record), " is not the latest checkpoint"));
  }
  Progress progress = WithMeshProgress(rounds[0], record.tracker().progress());
  if (record.tracker().evaluation_due()) progress.set_evaluation_due(true);
  RETURN_IF_ERROR(store().AddEvaluation(progress, record.job().checkpoint().keep()));
  latest_ = WithProgress(std::move(latest_), progress);
  RemoveUnlisted(progress.round());
  return absl::OkStatus();
}

// The folder is the launch's own, so unlike the coordinator's it keeps no file that it cannot use.
void CheckpointFolder::RemoveUnlisted(uint64_t end) const {
  for (const std::string_view extension : {kRecordExtension, CheckpointStore::kExtension}) {
    for (const auto& [round, path] : RoundFiles(folder_, extension)) {
      if (round >= end) break;
      const absl::StatusOr<Catalog::Listing> listing = catalog_->ListingOf(kLaunchJobId, round);
      if (listing.ok() && *listing != Catalog::Listing::kWithTensors) Discard(path);
    }
  }
}

std::optional<LaunchRecord> CheckpointFolder::Best() const {
  const std::vector<Progress> rounds = store().Rounds().value_or(std::vector<Progress>());
  const Progress* best = BestRound(rounds);
  if (best == nullptr) return std::nullopt;
  // All the checkpoints are of one job, so the latest record can stand in for a damaged one.
  return WithProgress(ReadLaunchRecord(folder_, best->round()).value_or(latest_), *best);
}

absl::StatusOr<TensorReader> CheckpointFolder::OpenTensors(const LaunchRecord& record) const {
  return TensorReader::OpenStored(store().PathOf(RoundOf(record)), record.digest());
}

absl::Status CheckpointFolder::Export(const LaunchRecord& record, const Path& staging) const {
  ASSIGN_OR_RETURN(TensorReader tensors, OpenTensors(record));
  RETURN_IF_ERROR(CopyModel(tensors, staging / kModelFile));
  return CopyMetrics(*catalog_, RoundOf(record), staging / kMetricsFile);
}

}  // namespace regatta
