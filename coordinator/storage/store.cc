#include "coordinator/storage/store.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "coordinator/aggregation/merge.h"
#include "coordinator/storage/retention.h"

namespace regatta {
namespace {

// Given up when the disk fills, so that the database can still record a cancel or a delete.
constexpr uint64_t kReserveBytes = 4 << 20;
constexpr uint64_t kSmallestReserveBytes = 32 << 10;

DiskResult Done(const absl::Status& status) {
  if (!status.ok()) return status;
  return std::nullopt;
}

absl::Status Allocate(const Path& path, uint64_t bytes) {
  ASSIGN_OR_RETURN(File file, File::Create(path));
  return file.Reserve(bytes);
}

// Whatever in `folder` is not `wanted`.
std::vector<Path> Others(const Path& folder, const std::set<Path>& wanted) {
  std::error_code ignored;
  std::vector<Path> strays;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (!wanted.contains(entry.path())) strays.push_back(entry.path());
  }
  return strays;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const Path& folder) {
  RETURN_IF_ERROR(MakeFolders(folder));
  absl::StatusOr<File> lock = File::OpenLocked(folder / "lock", /*wait=*/false);
  if (absl::IsFailedPrecondition(lock.status())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "another coordinator is using ", folder.string(), ". Stop it, or use another folder."));
  }
  RETURN_IF_ERROR(lock.status());
  // Files in these two get removed, so they must be ours.
  if (!Exists(folder / "regatta.db") && (Exists(folder / "jobs") || Exists(folder / "spool"))) {
    return absl::FailedPreconditionError(
        absl::StrCat(folder.string(), " has jobs/ or spool/ but no regatta.db. Put the database ",
                     "back, or use an empty folder for --state-dir."));
  }
  std::unique_ptr<Store> store(new Store(folder, *std::move(lock)));
  Discard(folder / "reserve");
  ASSIGN_OR_RETURN(store->catalog_, Catalog::Open(folder / "regatta.db"));
  RETURN_IF_ERROR(MakeFolders(folder / "jobs"));
  RETURN_IF_ERROR(MakeFolders(folder / "spool"));
  RETURN_IF_ERROR(Sync(folder));
  RETURN_IF_ERROR(store->RemoveStrays());
  store->TakeReserve();
  return store;
}

// What a crash left behind.
absl::Status Store::RemoveStrays() {
  std::ranges::for_each(Others(folder_ / "spool", {}), Discard);
  ASSIGN_OR_RETURN(const std::vector<Catalog::StoredJob> jobs, catalog_->LoadJobs());
  std::set<Path> folders;
  for (const Catalog::StoredJob& job : jobs) {
    const std::string& id = job.record.id();
    ASSIGN_OR_RETURN(const std::vector<Progress> rounds, catalog_->KeptRounds(id));
    std::set<Path> files = {InitPath(id)};
    for (const Progress& round : rounds) files.insert(RoundPath(id, round.round()));
    std::ranges::for_each(Others(JobFolder(id), files), Discard);
    folders.insert(JobFolder(id));
  }
  // The database may be what was lost, so these are for a person to judge.
  for (const Path& stray : Others(folder_ / "jobs", folders)) {
    LogWarning(stray.string(), " belongs to no job. Remove it if you do not need it.");
  }
  return absl::OkStatus();
}

// As much of it as there is room for.
void Store::TakeReserve() {
  uint64_t bytes = kReserveBytes;
  while (!Allocate(folder_ / "reserve", bytes).ok() && bytes > kSmallestReserveBytes) bytes /= 2;
}

Path Store::NewSpoolPath() { return folder_ / "spool" / absl::StrCat(++spooled_); }

Path Store::InitPath(const std::string& job_id) const {
  return JobFolder(job_id) / "init.safetensors";
}

Path Store::RoundPath(const std::string& job_id, uint64_t round) const {
  return JobFolder(job_id) / absl::StrFormat("round-%06d.safetensors", round);
}

absl::StatusOr<std::string> Store::CreateJob(const JobRecord& record,
                                             const std::optional<Path>& init) {
  if (init) RETURN_IF_ERROR(Sync(*init));
  const Lock lock(creating_);
  ASSIGN_OR_RETURN(std::string earlier, catalog_->FindRequest(record.request_id()));
  if (!earlier.empty()) return earlier;
  if (Exists(JobFolder(record.id()))) return absl::UnavailableError("the job's id is taken.");
  absl::Status status = MakeFolders(JobFolder(record.id()));
  if (status.ok() && init) status = Publish(*init, InitPath(record.id()));
  if (status.ok()) status = Sync(folder_ / "jobs");
  if (status.ok()) status = catalog_->InsertJob(record);
  if (status.ok()) return record.id();
  Discard(JobFolder(record.id()));
  return status;
}

DiskResult Store::Execute(const DiskOp& op) {
  const auto run = [&] {
    return std::visit([&](const auto& action) { return Do(op.job_id, action); }, op.action);
  };
  DiskResult result = run();
  const bool vital =
      std::holds_alternative<SaveJob>(op.action) || std::holds_alternative<DeleteJob>(op.action);
  if (vital && absl::IsResourceExhausted(result.status())) {
    Discard(folder_ / "reserve");
    result = run();
    TakeReserve();
  }
  return result;
}

DiskResult Store::Do(const std::string& /*job_id*/, const SaveJob& save) {
  return Done(catalog_->UpdateJob(save.record));
}

absl::StatusOr<TensorReader> Store::OpenIntact(const std::string& job_id,
                                               const Progress& progress) const {
  ASSIGN_OR_RETURN(
      TensorReader reader,
      TensorReader::OpenStored(RoundPath(job_id, progress.round()), progress.digest()));
  RETURN_IF_ERROR(reader.Verify().status());
  return reader;
}

DiskResult Store::Do(const std::string& job_id, const Restore& restore) {
  if (restore.room > 0) {
    // Only an attempt shows what a quota allows. The free figure spares most attempts.
    std::error_code unknown;
    if (std::filesystem::space(folder_, unknown).available < restore.room) {
      return FileError(ENOSPC, "write", folder_);
    }
    TakeReserve();
    RETURN_IF_ERROR(Allocate(ScratchPath(NewSpoolPath()).path(), restore.room));
  }
  RETURN_IF_ERROR(catalog_->UpdateJob(restore.record));
  RETURN_IF_ERROR(MakeFolders(JobFolder(job_id)));
  ASSIGN_OR_RETURN(const std::vector<Progress> rounds, catalog_->KeptRounds(job_id));
  for (size_t i = 0; i < rounds.size(); ++i) {
    absl::Status intact = OpenIntact(job_id, rounds[i]).status();
    if (intact.ok()) return rounds[i];
    if (!absl::IsDataLoss(intact)) return intact;
    const bool last = i + 1 == rounds.size();
    RETURN_IF_ERROR(catalog_->DropRoundsFrom(job_id, last ? 0 : rounds[i + 1].round() + 1));
    Discard(RoundPath(job_id, rounds[i].round()));
    v1::LogEntry entry;
    entry.set_kind("rolled_back");
    entry.set_text(absl::StrCat(
        "round ", rounds[i].round(), " is lost: ", intact.message(), ". Going back to ",
        last ? "the start" : absl::StrCat("round ", rounds[i + 1].round()), "."));
    LogWarning("job ", job_id, ": ", entry.text());
    catalog_->AppendLog(job_id, {entry}).IgnoreError();
  }
  return std::nullopt;
}

absl::StatusOr<Mixed> Store::WriteModel(const std::string& job_id, const Commit& commit,
                                        const Path& out) const {
  if (!commit.base || IsMesh(commit.spec)) {
    RETURN_IF_ERROR(Rename(*commit.updates[0].upload, out));
    ASSIGN_OR_RETURN(const TensorReader start, TensorReader::OpenStored(out));
    return Mixed{start.digest(), {}};
  }
  ASSIGN_OR_RETURN(
      TensorReader global,
      TensorReader::OpenStored(RoundPath(job_id, commit.base->round()), commit.base->digest()));
  std::vector<UpdateFile> updates;
  std::vector<ClientUpdate> clients;
  for (const Update& update : commit.updates) {
    ASSIGN_OR_RETURN(TensorReader reader, TensorReader::OpenStored(*update.upload));
    if (IsPersonalized(commit.spec)) {
      clients.push_back({update.shard, std::move(reader), update.shard_samples});
    } else {
      updates.push_back({std::move(reader), update.samples});
    }
  }
  if (IsPersonalized(commit.spec))
    return MixClients(commit.spec, commit.progress.round(), global, clients, commit.scores, out);
  ASSIGN_OR_RETURN(const uint32_t digest,
                   MergeUpdates(commit.spec, commit.progress.outer_steps(), global, updates, out));
  return Mixed{digest, {}};
}

DiskResult Store::Do(const std::string& job_id, const Commit& commit) {
  Progress progress = commit.progress;
  const ScratchPath fresh(NewSpoolPath());
  ASSIGN_OR_RETURN(const Mixed model, WriteModel(job_id, commit, fresh.path()));
  std::error_code ignored;
  progress.set_digest(model.digest);
  progress.clear_trust();
  for (const std::vector<double>& weights : model.trust) {
    google::protobuf::ListValue& row = *progress.add_trust();
    for (const double weight : weights) row.add_values()->set_number_value(weight);
  }
  progress.set_file_bytes(std::filesystem::file_size(fresh.path(), ignored));
  const Path path = RoundPath(job_id, progress.round());
  RETURN_IF_ERROR(IsCheckpoint(progress) ? Publish(fresh.path(), path)
                                         : Rename(fresh.path(), path));
  v1::RoundMetrics metrics = commit.metrics;
  *metrics.mutable_trust() = progress.trust();
  if (!metrics.has_time()) *metrics.mutable_time() = ToProto(absl::Now());
  *progress.mutable_commit_time() = metrics.time();
  if (IsCheckpoint(progress)) *progress.mutable_checkpoint_time() = ToProto(absl::Now());
  RETURN_IF_ERROR(catalog_->AddRound(job_id, progress, metrics, commit.earlier));
  Prune(job_id, commit.spec.checkpoint().keep());
  return progress;
}

DiskResult Store::Do(const std::string& job_id, const SaveEvaluation& save) {
  RETURN_IF_ERROR(catalog_->AddEvaluation(job_id, save.progress));
  Prune(job_id, save.keep);
  return save.progress;
}

// A failure here loses nothing, and the next round tries again.
void Store::Prune(const std::string& job_id, uint32_t keep) {
  const absl::StatusOr<std::vector<Progress>> rounds = catalog_->KeptRounds(job_id);
  if (!rounds.ok()) return;
  for (const uint64_t round : ExpiredRounds(*rounds, keep)) {
    if (catalog_->ForgetTensors(job_id, round).ok()) Discard(RoundPath(job_id, round));
  }
}

DiskResult Store::Do(const std::string& job_id, const AppendLog& log) {
  return Done(catalog_->AppendLog(job_id, log.entries));
}

DiskResult Store::Do(const std::string& job_id, const DeleteJob& /*removal*/) {
  RETURN_IF_ERROR(catalog_->DeleteJob(job_id));
  Discard(JobFolder(job_id));
  return std::nullopt;
}

absl::StatusOr<Store::OpenRound> Store::OpenForDownload(const v1::DownloadRequest& request) {
  const std::string& id = request.job_id();
  ASSIGN_OR_RETURN(std::vector<Progress> rounds, catalog_->KeptRounds(id));
  if (rounds.empty()) return absl::FailedPreconditionError("job " + id + " has no model yet.");
  if (request.best()) {
    const Progress* best = BestRound(rounds);
    if (best == nullptr) {
      return absl::FailedPreconditionError("no checkpoint of job " + id + " has been evaluated.");
    }
    rounds = {*best};
  } else if (request.has_round()) {
    const auto wanted = std::ranges::find(rounds, request.round(), &Progress::round);
    if (wanted == rounds.end()) {
      const auto number = [](std::string* out, const Progress& p) {
        absl::StrAppend(out, p.round());
      };
      return absl::NotFoundError(
          absl::StrCat("round ", request.round(),
                       " is not stored. These are: ", absl::StrJoin(rounds, ", ", number), "."));
    }
    rounds = {*wanted};
  }
  std::vector<std::string> warnings;
  absl::Status error;
  for (Progress& round : rounds) {
    absl::StatusOr<TensorReader> reader = OpenIntact(id, round);
    if (reader.ok()) return OpenRound{std::move(round), *std::move(reader), std::move(warnings)};
    error = reader.status();
    if (!absl::IsDataLoss(error)) break;
    warnings.push_back(absl::StrCat("round ", round.round(), " is lost: ", error.message()));
  }
  return error;
}

}  // namespace regatta
