#include "common/results/results_folder.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "common/results/given_weights.h"
#include "common/results/results.h"

namespace regatta {
namespace {

constexpr const char* kFolderLock = ".regatta-lock";
constexpr const char* kStaging = ".regatta-staging";

absl::Status WouldReplace(const Path& path, std::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat("--out: the results would replace ", path.string(),
                                                 ", ", what, ". Choose another folder."));
}

// Unlike Exists, it counts a link that leads nowhere, since that is somebody's file too.
bool IsTaken(const Path& path) {
  std::error_code absent;
  return std::filesystem::exists(std::filesystem::symlink_status(path, absent));
}

// The lock's holder removes the file when it is done. So a file that has just been locked may no
// longer be the one at that path, and it is then tried again.
absl::StatusOr<File> LockFolder(const Path& folder) {
  while (true) {
    absl::StatusOr<File> lock = File::OpenLocked(folder / kFolderLock, /*wait=*/false);
    if (absl::IsFailedPrecondition(lock.status())) {
      return absl::FailedPreconditionError(absl::StrCat(
          "another launch, run or download is using ", folder.string(),
          ". If both are ranks of one job, their launcher has not told them so. Otherwise choose "
          "another --out."));
    }
    if (!lock.ok() || lock->InPlace()) return lock;
  }
}

bool HoldsResults(const Path& folder, const Manifest& manifest) {
  return !manifest.results_of.empty() && std::ranges::any_of(manifest.files, [&](const auto& file) {
    return Exists(folder / file.first);
  });
}

bool HoldsCheckpoints(const Path& folder) {
  const auto any_starts = [](const Path& parent, std::string_view start) {
    return std::ranges::any_of(EntriesOf(parent), [&](const Path& entry) {
      return entry.filename().string().starts_with(start);
    });
  };
  return any_starts(folder, kRunStatePrefix) || any_starts(folder / kCheckpointsFolder, "round-");
}

bool IsContinuedBy(const Claimant& claimant, const Path& folder, const Manifest& manifest) {
  return claimant.continues && manifest.claimed_by.starts_with(kLaunchKeyPrefix) &&
         claimant.continues(folder / kCheckpointsFolder);
}

// The folders in runs/ whose names begin with the job's. The others are not read, since reading a
// folder of format 1 takes a checksum of each of its files.
std::vector<std::pair<Path, Manifest>> NamesakesOf(const Claimant& claimant) {
  std::vector<std::pair<Path, Manifest>> found;
  for (const Path& folder : EntriesOf("runs")) {
    if (folder.filename().string().starts_with(Slug(claimant.job.name())))
      found.emplace_back(folder, Manifest::Read(folder).value_or(Manifest()));
  }
  return found;
}

// All the files below `root`, as paths relative to `root`.
std::vector<Path> FilesBelow(const Path& root, const Path& inner = {}) {
  std::vector<Path> names;
  for (const Path& entry : EntriesOf(root / inner)) {
    const Path name = inner / entry.filename();
    std::error_code absent;
    const std::vector<Path> below =
        std::filesystem::is_directory(entry, absent) ? FilesBelow(root, name) : std::vector{name};
    names.insert(names.end(), below.begin(), below.end());
  }
  return names;
}

// Whether `name` is a file that Regatta wrote, or a folder of only such files.
bool WroteAll(const Manifest& manifest, const Path& folder, const Path& name) {
  if (std::error_code absent;
      !std::filesystem::is_directory(std::filesystem::symlink_status(folder / name, absent)))
    return manifest.Wrote(folder, name);
  const std::vector<Path> entries = EntriesOf(folder / name);
  return !entries.empty() && std::ranges::all_of(entries, [&](const Path& entry) {
    return WroteAll(manifest, folder, name / entry.filename());
  });
}

// Removes the file, and then each folder above it that has become empty.
void RemoveFile(const Path& folder, Path name) {
  std::error_code unless_empty;
  while (!name.empty() && std::filesystem::remove(folder / name, unless_empty))
    name = name.parent_path();
}

// Moves the file `name`. The folders that are made for it get the permissions of those that it
// comes from.
absl::Status MoveFile(const Path& from, const Path& to, const Path& name) {
  Path inner;
  for (const Path& part : name.parent_path()) {
    inner /= part;
    std::error_code error;
    std::filesystem::create_directory(to / inner, from / inner, error);
    if (error) return FileError(error.value(), "create the folder", to / inner);
    if (part == kPrivateFolder) MakePrivate(to / inner);
  }
  return Rename(from / name, to / name);
}

}  // namespace

std::vector<Path> InputsOf(const v1::JobSpec& job, const Path& job_file, const Path& data_dir) {
  std::vector<Path> inputs = {job_file};
  if (!UploadOf(job).empty()) inputs.push_back(job_file.parent_path() / UploadOf(job));
  if (job.model().has_init_from())
    inputs.back() = FindGivenWeights(job, job_file.parent_path()).value_or(inputs.back());
  const v1::Model::Script& script = job.model().script();
  if (script.has_path()) inputs.push_back(job_file.parent_path() / script.path());
  for (const std::string& path : script.files()) inputs.push_back(job_file.parent_path() / path);
  if (job.model().has_huggingface()) inputs.push_back(data_dir / job.model().huggingface().name());
  for (const std::string& path : DataPathsOf(job)) inputs.push_back(data_dir / path);
  return inputs;
}

// The catalog goes last, so that a kill never leaves checkpoints without one.
void RemoveLaunchCheckpoints(const Path& folder) {
  Discard(folder / kOutputFolder);
  for (const Path& file : EntriesOf(folder)) {
    if (file.filename().string().starts_with("round-") &&
        (file.extension() == ".record" || file.extension() == ".safetensors"))
      Discard(file);
  }
  for (const char* name : {kMetricsFile, kLaunchTensorScratch, kLaunchRecordScratch, kLaunchPaused})
    Discard(folder / name);
  RemoveLaunchCatalog(folder);
}

// SQLite ignores a log whose database is gone, but a database without its log may be damaged.
void RemoveLaunchCatalog(const Path& folder) {
  for (const char* suffix : {"", "-wal", "-journal"})
    Discard(folder / absl::StrCat(kLaunchCatalog, suffix));
}

std::vector<Path> ResultsFolder::ContinuedBy(const Claimant& claimant) {
  std::vector<Path> folders;
  if (!claimant.continues) return folders;
  for (const auto& [folder, manifest] : NamesakesOf(claimant)) {
    if (IsContinuedBy(claimant, folder, manifest)) folders.push_back(folder);
  }
  return folders;
}

Path ResultsFolder::Default(const Claimant& claimant, bool unfinished) {
  for (const auto& [folder, manifest] : NamesakesOf(claimant)) {
    if (manifest.claimed_by == claimant.key &&
        (claimant.overwrite || !unfinished || manifest.results_of != claimant.key))
      return folder;
  }
  if (const std::vector<Path> continued = ContinuedBy(claimant); !continued.empty())
    return continued.front();
  const std::string name = Slug(claimant.job.name());
  for (int n = 1;; ++n) {
    Path folder = Path("runs") / (n == 1 ? name : absl::StrCat(name, "-", n));
    const absl::StatusOr<Manifest> manifest = Manifest::Read(folder);
    if (manifest.ok() && manifest->claimed_by.empty() && !Exists(folder / kModelFile))
      return folder;
  }
}

absl::Status ResultsFolder::CheckOwner(const Path& folder, const Claimant& claimant) {
  if (std::error_code absent; Exists(folder) && !std::filesystem::is_directory(folder, absent))
    return absl::InvalidArgumentError("--out: " + folder.string() + " is not a folder.");
  ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Read(folder));
  // A job that has left nothing, and does not hold the lock, has nothing to lose.
  if (claimant.overwrite || manifest.claimed_by.empty() || manifest.claimed_by == claimant.key ||
      !(HoldsResults(folder, manifest) || HoldsCheckpoints(folder)) ||
      IsContinuedBy(claimant, folder, manifest))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--out: ", folder.string(), " holds ",
                   manifest.results_of.empty()
                       ? "another job's checkpoints (a changed setting or script makes another job)"
                       : "another job's results",
                   ". Choose another folder, or add --overwrite to replace what is there."));
}

ResultsFolder::ResultsFolder(Path folder, Claimant claimant, File lock, bool made)
    : folder_(std::move(folder)),
      claimant_(std::move(claimant)),
      lock_(std::move(lock)),
      made_(made) {}

absl::StatusOr<std::unique_ptr<ResultsFolder>> ResultsFolder::Open(const Path& folder,
                                                                   Claimant claimant) {
  const bool made = !Exists(folder);
  if (std::error_code absent; !made && !std::filesystem::is_directory(folder, absent))
    return CheckOwner(folder, claimant);
  RETURN_IF_ERROR(MakeFolders(folder));
  ASSIGN_OR_RETURN(File lock, LockFolder(folder));
  std::unique_ptr<ResultsFolder> self(
      new ResultsFolder(folder, std::move(claimant), std::move(lock), made));
  RETURN_IF_ERROR(CheckOwner(folder, self->claimant_));
  ASSIGN_OR_RETURN(self->manifest_, Manifest::Read(folder));
  self->earlier_claim_ = self->manifest_.claimed_by;
  std::vector<Path> names = ResultNames(self->claimant_.job);
  for (const Path& name : ResultNames(self->claimant_.job)) names.push_back(kBestFolder / name);
  RETURN_IF_ERROR(self->CheckFiles(names));
  return self;
}

ResultsFolder::~ResultsFolder() {
  Discard(folder_ / kStaging);
  Discard(lock_.path());
  if (std::error_code unless_empty; made_) std::filesystem::remove(folder_, unless_empty);
}

absl::Status ResultsFolder::CheckFiles(const std::vector<Path>& names) const {
  std::vector<Path> touched = names;
  for (const auto& [name, signature] : manifest_.files) touched.emplace_back(name);
  for (const Path& name : touched) {
    const Path path = folder_ / name;
    // A pretrained model is a folder of such files.
    const auto reads_it = [&](const Path& input) {
      return SameFile(input, path) ||
             (name.extension() == ".safetensors" && Exists(path) && IsFineTune(claimant_.job) &&
              SameFile(input, path.parent_path()));
    };
    if (std::ranges::any_of(claimant_.inputs, reads_it))
      return WouldReplace(path, "which the job reads");
  }
  for (const Path& name : names) {
    if (IsTaken(folder_ / name) && !WroteAll(manifest_, folder_, name))
      return WouldReplace(folder_ / name,
                          "which Regatta did not write, or which has changed since");
    for (Path above = name.parent_path(); !above.empty(); above = above.parent_path()) {
      if (std::error_code absent; IsTaken(folder_ / above) &&
                                  !std::filesystem::is_directory(folder_ / above, absent) &&
                                  !manifest_.Wrote(folder_, above))
        return WouldReplace(folder_ / above, "which Regatta did not write");
    }
  }
  return absl::OkStatus();
}

absl::Status ResultsFolder::Claim() {
  manifest_.claimed_by = claimant_.key;
  return manifest_.Write(folder_);
}

void ResultsFolder::Abandon() {
  const bool was_others = earlier_claim_ != claimant_.key;
  manifest_.claimed_by = was_others ? earlier_claim_ : manifest_.results_of;
  manifest_.Write(folder_).IgnoreError();
}

absl::Status ResultsFolder::CheckData(const std::string& data) const {
  if (claimant_.overwrite || manifest_.results_of != claimant_.key || manifest_.data == data ||
      !HoldsResults(folder_, manifest_))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "--out: " + folder_.string() +
      " holds this job's results on other data. Add --overwrite to replace them.");
}

absl::StatusOr<Path> ResultsFolder::Stage() const {
  Discard(folder_ / kStaging);
  RETURN_IF_ERROR(MakeFolders(folder_ / kStaging));
  return folder_ / kStaging;
}

absl::Status ResultsFolder::Swap(Manifest next) {
  const Path staging = folder_ / kStaging;
  std::vector<Path> names = FilesBelow(staging);
  RETURN_IF_ERROR(CheckFiles(names));
  for (const Path& name : names) {
    RETURN_IF_ERROR(Sync(staging / name));
    RETURN_IF_ERROR(next.Add(staging, name));
  }
  std::vector<Path> old;
  for (const auto& [name, signature] : manifest_.files) {
    if (manifest_.Wrote(folder_, name)) old.emplace_back(name);
  }
  // `coordinator tensorboard` adds these later.
  for (const Path& file : EventFilesIn(folder_)) {
    if (manifest_.results_of != next.results_of) old.push_back(file.filename());
  }
  // The old summary is removed first, and the new one is moved in last.
  const auto is_summary = [](const Path& name) { return name == kSummaryFile; };
  std::ranges::stable_partition(old, is_summary);
  std::ranges::stable_partition(names, std::not_fn(is_summary));

  // What is left takes moments, so Ctrl-C can wait.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const absl::Cleanup unblock = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  manifest_.claimed_by = next.claimed_by;
  manifest_.files.insert(next.files.begin(), next.files.end());
  RETURN_IF_ERROR(manifest_.Write(folder_));
  for (const Path& name : old) RemoveFile(folder_, name);
  for (const Path& name : names) RETURN_IF_ERROR(MoveFile(staging, folder_, name));
  for (const Path& name : names) {
    if (name.has_parent_path()) RETURN_IF_ERROR(Sync(folder_ / name.parent_path()));
  }
  manifest_ = std::move(next);
  return manifest_.Write(folder_);
}

void ResultsFolder::RemoveOthersCheckpoints() const {
  const Path checkpoints = folder_ / kCheckpointsFolder;
  if (!claimant_.key.starts_with(kLaunchKeyPrefix) && Exists(checkpoints / "lock")) {
    RemoveLaunchCheckpoints(checkpoints);
    RemoveFile(folder_, Path(kCheckpointsFolder) / "lock");
  }
  for (const Path& state : EntriesOf(folder_)) {
    const std::string name = state.filename();
    if (name.starts_with(kRunStatePrefix) && Exists(state / "regatta.db") &&
        claimant_.key != "run:" + name.substr(kRunStatePrefix.size()))
      Discard(state);
  }
}

absl::Status ResultsFolder::PublishStaged(const std::string& data) {
  RETURN_IF_ERROR(CheckData(data));
  RETURN_IF_ERROR(Swap({claimant_.key, claimant_.key, data, {}}));
  if (claimant_.overwrite) RemoveOthersCheckpoints();
  return absl::OkStatus();
}

absl::Status ResultsFolder::WriteSummaryAlone(const v1::JobStatus& status) {
  if (!manifest_.results_of.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Path staging, Stage());
  RETURN_IF_ERROR(WriteSummary(status, staging));
  return Swap({manifest_.claimed_by, "", "", {}});
}

}  // namespace regatta
