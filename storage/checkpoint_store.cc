#include "storage/checkpoint_store.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"

namespace regatta {
namespace {

absl::Status SetAside(const Path& path) {
  Path aside;
  for (int n = 1; aside.empty() || Exists(aside); ++n)
    aside = absl::StrCat(path.string(), ".unlisted-", n);
  LogWarning(path.string(), " was not in the database. It is now ", aside.string());
  return Rename(path, aside);
}

}  // namespace

Path RoundFile(const Path& folder, uint64_t round, std::string_view extension) {
  return folder / absl::StrFormat("round-%06d.%s", round, extension);
}

std::map<uint64_t, Path> RoundFiles(const Path& folder, std::string_view extension) {
  std::map<uint64_t, Path> files;
  for (const Path& path : EntriesOf(folder)) {
    const std::string stem = path.stem();
    if (uint64_t round = 0; absl::SimpleAtoi(absl::StripPrefix(stem, "round-"), &round) &&
                            path == RoundFile(folder, round, extension)) {
      files.emplace(round, path);
    }
  }
  return files;
}

absl::StatusOr<TensorReader> CheckpointStore::Open(const Progress& round) const {
  ASSIGN_OR_RETURN(TensorReader reader,
                   TensorReader::OpenStored(PathOf(round.round()), round.digest()));
  RETURN_IF_ERROR(reader.Verify().status());
  return reader;
}

// Once a round has a row, its file counts as the catalog's, and may be pruned. So a file that is
// there before the row gets another name.
absl::Status CheckpointStore::SetAsideUnlisted(const Progress& progress,
                                               const std::vector<v1::RoundMetrics>& earlier) const {
  if (!earlier.empty()) {
    for (const auto& [round, path] : RoundFiles(folder_, kExtension)) {
      if (std::ranges::count(earlier, round, &v1::RoundMetrics::round) > 0)
        RETURN_IF_ERROR(SetAside(path));
    }
  }
  // A file with the same digest holds the same model, or a damaged copy of it.
  const Path path = PathOf(progress.round());
  if (!Exists(path) || TensorReader::OpenStored(path, progress.digest()).ok())
    return absl::OkStatus();
  return SetAside(path);
}

absl::StatusOr<Progress> CheckpointStore::Add(const Path& file, Progress progress,
                                              const v1::RoundMetrics& line,
                                              const std::vector<v1::RoundMetrics>& earlier,
                                              uint32_t keep) const {
  std::error_code unknown;
  progress.set_file_bytes(std::filesystem::file_size(file, unknown));
  RETURN_IF_ERROR(SetAsideUnlisted(progress, earlier));
  const Path path = PathOf(progress.round());
  RETURN_IF_ERROR(IsCheckpoint(progress) ? Publish(file, path) : Rename(file, path));
  if (IsCheckpoint(progress)) *progress.mutable_checkpoint_time() = ToProto(absl::Now());
  RETURN_IF_ERROR(catalog_.AddRound(job_id_, progress, line, earlier));
  Prune(keep);
  return progress;
}

absl::Status CheckpointStore::AddEvaluation(const Progress& progress, uint32_t keep) const {
  // The round may have become a checkpoint only now, by ending its job early.
  if (progress.best_eval().round() == progress.round() || IsCheckpoint(progress)) {
    RETURN_IF_ERROR(Sync(PathOf(progress.round())));
    RETURN_IF_ERROR(Sync(folder_));
  }
  RETURN_IF_ERROR(catalog_.AddEvaluation(job_id_, progress));
  Prune(keep);
  return absl::OkStatus();
}

absl::Status CheckpointStore::MakeDurable(const Progress& round) const {
  if (IsCheckpoint(round)) return absl::OkStatus();
  RETURN_IF_ERROR(Sync(PathOf(round.round())));
  return Sync(folder_);
}

absl::StatusOr<CheckpointStore::Recovery> CheckpointStore::FindIntact(const Check& check) const {
  Recovery recovery;
  ASSIGN_OR_RETURN(recovery.kept, Rounds());
  while (!recovery.kept.empty()) {
    const Progress& round = recovery.kept.front();
    absl::Status intact = check(round);
    if (intact.ok()) intact = Open(round).status();
    if (intact.ok()) break;
    if (!absl::IsDataLoss(intact)) return intact;
    recovery.lost.emplace_back(round.round(), intact.message());
    recovery.kept.erase(recovery.kept.begin());
  }
  return recovery;
}

absl::Status CheckpointStore::RollBack(const Recovery& recovery) const {
  return catalog_.DropRoundsFrom(job_id_,
                                 recovery.kept.empty() ? 0 : recovery.kept.front().round() + 1);
}

void CheckpointStore::Prune(uint32_t keep) const {
  const absl::StatusOr<std::vector<uint64_t>> expired = catalog_.ExpiredRounds(job_id_, keep);
  if (!expired.ok()) return;
  for (const uint64_t round : *expired) {
    if (catalog_.ForgetTensors(job_id_, round).ok()) Discard(PathOf(round));
  }
}

void CheckpointStore::FinishPruning(uint32_t keep) const {
  Prune(keep);
  for (const auto& [round, path] : RoundFiles(folder_, kExtension)) {
    const absl::StatusOr<Catalog::Listing> listing = catalog_.ListingOf(job_id_, round);
    if (listing.ok() && *listing == Catalog::Listing::kMetricsOnly) Discard(path);
  }
}

}  // namespace regatta
