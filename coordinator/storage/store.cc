#include "coordinator/storage/store.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/json/print_message.h"
#include "coordinator/core/clients.h"
#include "coordinator/storage/round_model.h"
#include "storage/retention.h"

namespace regatta {
namespace {

// The size of the file `reserve`. It is removed when the disk fills, so that the database can still
// record a cancel or a delete.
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
  std::vector<Path> strays = EntriesOf(folder);
  std::erase_if(strays, [&](const Path& path) { return wanted.contains(path); });
  return strays;
}

bool HasIntactState(const Progress& round, const IntactStates& intact) {
  v1::Task task;
  NamePrivateStates(round, intact.client, task);
  // Zero stands for the state that a script begins with.
  const uint32_t name = task.private_states().empty() ? 0 : *task.private_states().rbegin();
  return std::ranges::count(intact.names, name) > 0;
}

std::optional<uint32_t> DigestOfUpload(const Path& path) {
  const absl::StatusOr<TensorReader> reader = TensorReader::OpenStored(path);
  return reader.ok() ? std::optional(reader->digest()) : std::nullopt;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const Path& folder) {
  RETURN_IF_ERROR(MakePrivateFolders(folder));
  absl::StatusOr<File> lock = File::OpenLocked(folder / "lock", /*wait=*/false);
  if (absl::IsFailedPrecondition(lock.status())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "another coordinator is using ", folder.string(), ". Stop it, or use another folder."));
  }
  RETURN_IF_ERROR(lock.status());
  // The store removes files from jobs/ and spool/, so it must not adopt folders that it did not
  // make.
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
  // Only the store's own entries are made private, as other users may need the folder itself.
  for (const char* own : {"regatta.db", "regatta.db-wal", "jobs", "spool", "lock"})
    MakePrivate(folder / own);
  RETURN_IF_ERROR(Sync(folder));
  std::ranges::for_each(EntriesOf(folder / "spool"), Discard);
  RETURN_IF_ERROR(store->Tidy());
  store->TakeReserve();
  return store;
}

absl::Status Store::Tidy() {
  ASSIGN_OR_RETURN(const std::vector<Catalog::StoredJob> jobs, catalog_->LoadJobs());
  std::set<Path> folders;
  for (const Catalog::StoredJob& job : jobs) {
    const std::string& id = job.record.id();
    folders.insert(JobFolder(id));
    if (job.damaged) {
      LogWarning("the record of job ", id, " is damaged. ", JobFolder(id).string(),
                 " is left alone.");
      continue;
    }
    RoundsOf(id).FinishPruning(job.record.spec().checkpoint().keep());
    ReportStrays(id);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> deleted, catalog_->DeletedJobs());
  for (const Path& stray : Others(folder_ / "jobs", folders)) {
    if (std::ranges::count(deleted, stray.filename().string()) > 0) {
      Discard(stray);
    } else {
      LogWarning(stray.string(), " belongs to no job. Remove it if you do not need it.");
    }
  }
  return absl::OkStatus();
}

// Only warns of missing and unknown files. The database may be an old one, or a volume may not be
// mounted, so a person must judge them.
void Store::ReportStrays(const std::string& job_id) const {
  std::set<Path> files = {InitPath(job_id), AttachmentsPath(job_id), OutputsPath(job_id)};
  for (const Progress& round : RoundsOf(job_id).Rounds().value_or(std::vector<Progress>())) {
    const Path path = *files.insert(RoundPath(job_id, round.round())).first;
    if (!Exists(path)) LogWarning(path.string(), " is missing, though the database lists it.");
  }
  for (const Path& stray : Others(JobFolder(job_id), files))
    LogWarning(stray.string(), " is not in the database, and is left alone.");
}

absl::Status Store::CheckInPlace() const {
  if (lock_.InPlace() && Exists(folder_ / "regatta.db")) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the state folder ", folder_.string(),
      " has been removed or replaced, so nothing can be stored. Restart the coordinator."));
}

// Allocates the reserve file, or as much of it as there is room for.
void Store::TakeReserve() {
  uint64_t bytes = kReserveBytes;
  while (!Allocate(folder_ / "reserve", bytes).ok() && bytes > kSmallestReserveBytes) bytes /= 2;
}

Path Store::NewSpoolPath() { return folder_ / "spool" / absl::StrCat(++spooled_); }

Path Store::InitPath(const std::string& job_id) const {
  return JobFolder(job_id) / "init.safetensors";
}

Path Store::RoundPath(const std::string& job_id, uint64_t round) const {
  return RoundsOf(job_id).PathOf(round);
}

absl::StatusOr<std::string> Store::FindRepeated(const JobRecord& record,
                                                const std::optional<Path>& init) {
  ASSIGN_OR_RETURN(const std::vector<JobRecord> earlier,
                   catalog_->FindRequest(record.request_id()));
  for (const JobRecord& other : earlier) {
    if ((other.owner().empty() || other.owner() == record.owner()) &&
        PrintMessage(other.spec(), JsonStyle::kSettings) ==
            PrintMessage(record.spec(), JsonStyle::kSettings) &&
        (!init || DigestOfUpload(*init) == DigestOfUpload(InitPath(other.id()))))
      return other.id();
  }
  return "";
}

absl::StatusOr<std::string> Store::CreateJob(const JobRecord& record,
                                             const std::optional<Path>& init) {
  RETURN_IF_ERROR(CheckInPlace());
  if (init) RETURN_IF_ERROR(Sync(*init));
  const Lock lock(creating_);
  ASSIGN_OR_RETURN(std::string earlier, FindRepeated(record, init));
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
  RETURN_IF_ERROR(CheckInPlace());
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

DiskResult Store::Do(const std::string& job_id, const SaveJob& save) {
  // A job that stops keeps its latest round through a power cut, even if that is no checkpoint.
  if (save.record.state() != v1::JOB_STATE_RUNNING) {
    const CheckpointStore store = RoundsOf(job_id);
    const auto rounds = store.Rounds().value_or(std::vector<Progress>());
    if (!rounds.empty()) store.MakeDurable(rounds[0]).IgnoreError();
  }
  return Done(catalog_->UpdateJob(save.record));
}

absl::Status Store::CheckRoom(uint64_t bytes) {
  // Only an attempt to allocate shows what a quota allows. Checking the free space first saves most
  // attempts.
  std::error_code unknown;
  if (std::filesystem::space(folder_, unknown).available < bytes)
    return FileError(ENOSPC, "write", folder_);
  TakeReserve();
  return Allocate(ScratchPath(NewSpoolPath()).path(), bytes);
}

DiskResult Store::Do(const std::string& job_id, const Restore& restore) {
  if (restore.room > 0) RETURN_IF_ERROR(CheckRoom(restore.room));
  RETURN_IF_ERROR(catalog_->UpdateJob(restore.record));
  const CheckpointStore store = RoundsOf(job_id);
  ASSIGN_OR_RETURN(const std::vector<Progress> rounds, store.Rounds());
  const auto there = [&](const Progress& round) {
    return Exists(RoundPath(job_id, round.round()));
  };
  if (!rounds.empty() && std::ranges::none_of(rounds, there)) {
    return absl::FailedPreconditionError(
        absl::StrCat("none of its stored rounds is there, such as ",
                     RoundPath(job_id, rounds[0].round()).string(),
                     ". If a volume is not mounted, or the database is an old one, put that right "
                     "and resume it. "
                     "Nothing has been removed."));
  }
  RETURN_IF_ERROR(MakeFolders(JobFolder(job_id)));
  const auto has_private_tensors = [&](const Progress& round) {
    return !restore.intact || HasIntactState(round, *restore.intact)
               ? absl::OkStatus()
               : absl::DataLossError("a client's private tensors are gone");
  };
  ASSIGN_OR_RETURN(const CheckpointStore::Recovery recovery, store.FindIntact(has_private_tensors));
  if (restore.intact && recovery.kept.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the private tensors of client ", restore.intact->client,
                     " are lost for every stored round. Start its worker with the --state-dir "
                     "that it had, and resume the job."));
  }
  RETURN_IF_ERROR(store.RollBack(recovery));
  LogRollback(job_id, recovery);
  if (recovery.kept.empty()) return std::nullopt;
  Progress latest = WithBestOf(recovery.kept);
  // Each client's private state of the best round must be kept too.
  if (const Progress* best = BestRound(recovery.kept)) MarkBest(*best, latest);
  return latest;
}

void Store::LogRollback(const std::string& job_id, const CheckpointStore::Recovery& recovery) {
  const std::string target =
      recovery.kept.empty() ? "the start" : absl::StrCat("round ", recovery.kept[0].round());
  for (const auto& [round, reason] : recovery.lost) {
    v1::LogEntry entry;
    entry.set_kind("rolled_back");
    entry.set_text(
        absl::StrCat("round ", round, " is lost: ", reason, ". Going back to ", target, "."));
    LogWarning("job ", job_id, ": ", entry.text());
    catalog_->AppendLog(job_id, {entry}).IgnoreError();
  }
}

absl::StatusOr<TensorReader> Store::OpenAttachments(const std::string& job_id) const {
  ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(AttachmentsPath(job_id)));
  RETURN_IF_ERROR(file.Verify().status());
  return file;
}

DiskResult Store::Do(const std::string& job_id, const Commit& commit) {
  const ScratchPath fresh(NewSpoolPath());
  const ScratchPath attachments(NewSpoolPath());
  const Path base = commit.base ? RoundPath(job_id, commit.base->round()) : Path();
  ASSIGN_OR_RETURN(const Mixed model,
                   WriteRoundModel(commit, {base, fresh.path(), attachments.path()}));
  if (Exists(attachments.path()))
    RETURN_IF_ERROR(Publish(attachments.path(), AttachmentsPath(job_id)));
  Progress progress = commit.progress;
  progress.set_digest(model.digest);
  progress.clear_trust();
  for (const std::vector<double>& weights : model.trust) {
    google::protobuf::ListValue& row = *progress.add_trust();
    for (const double weight : weights) row.add_values()->set_number_value(weight);
  }
  v1::RoundMetrics metrics = commit.metrics;
  *metrics.mutable_trust() = progress.trust();
  if (!metrics.has_time()) *metrics.mutable_time() = ToProto(absl::Now());
  *progress.mutable_commit_time() = metrics.time();
  return RoundsOf(job_id).Add(fresh.path(), std::move(progress), metrics, commit.earlier,
                              commit.spec.checkpoint().keep());
}

DiskResult Store::Do(const std::string& job_id, const SaveEvaluation& save) {
  RETURN_IF_ERROR(RoundsOf(job_id).AddEvaluation(save.progress, save.keep));
  return save.progress;
}

DiskResult Store::Do(const std::string& /*job_id*/, const SpendBudget& spend) {
  RETURN_IF_ERROR(catalog_->UpdateJob(spend.record));
  return spend.latest;
}

DiskResult Store::Do(const std::string& job_id, const SaveOutputs& save) {
  if (save.files) {
    RETURN_IF_ERROR(Publish(*save.files, OutputsPath(job_id)));
  } else if (Exists(OutputsPath(job_id))) {
    // The stored files belong to a last round that was rolled back.
    Discard(OutputsPath(job_id));
    RETURN_IF_ERROR(Sync(JobFolder(job_id)));
  }
  RETURN_IF_ERROR(catalog_->AddEvaluation(job_id, save.progress));
  return save.progress;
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
  ASSIGN_OR_RETURN(const std::vector<Progress> rounds, RoundsOf(id).Rounds());
  if (rounds.empty()) return absl::FailedPreconditionError("job " + id + " has no model yet.");
  const Progress* best = BestRound(rounds);
  const Progress* wanted = request.best() ? best : rounds.data();
  if (request.has_round()) {
    const auto found = std::ranges::find(rounds, request.round(), &Progress::round);
    wanted = found == rounds.end() ? nullptr : &*found;
  }
  const std::string stored = absl::StrJoin(
      rounds, ", ", [](std::string* out, const Progress& p) { absl::StrAppend(out, p.round()); });
  if (wanted == nullptr && request.best()) {
    return absl::FailedPreconditionError("no stored round of job " + id +
                                         " has been evaluated with a finite figure.");
  }
  if (wanted == nullptr) {
    return absl::NotFoundError(
        absl::StrCat("round ", request.round(), " is not stored. These are: ", stored, "."));
  }
  absl::StatusOr<TensorReader> reader = RoundsOf(id).Open(*wanted);
  if (absl::IsDataLoss(reader.status())) {
    return absl::DataLossError(
        absl::StrCat("round ", wanted->round(), " is lost: ", reader.status().message(),
                     ". Ask for another with --round. These are stored: ", stored, "."));
  }
  RETURN_IF_ERROR(reader.status());
  return OpenRound{*wanted, *std::move(reader), best == nullptr ? 0 : best->round()};
}

}  // namespace regatta
