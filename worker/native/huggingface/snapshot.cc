#include "worker/native/huggingface/snapshot.h"

#include <unistd.h>

#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr size_t kMaxRefBytes = 100;
constexpr absl::Duration kLockPoll = absl::Milliseconds(50);

absl::StatusOr<File> AwaitLock(const Path& path, const std::function<void()>& tick) {
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  while (true) {
    absl::StatusOr<File> lock = File::OpenLocked(path, /*wait=*/false);
    if (!absl::IsFailedPrecondition(lock.status())) return lock;
    tick();
    absl::SleepFor(kLockPoll);
  }
}

absl::Status WriteAtOnce(const Path& path, std::string_view contents) {
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  const ScratchPath scratch(absl::StrCat(path.string(), ".", absl::Hex(UniqueNumber()), ".tmp"));
  RETURN_IF_ERROR(WriteWholeFile(scratch.path(), contents));
  return Publish(scratch.path(), path);
}

}  // namespace

PretrainedCache::PretrainedCache(const Path& cache, const std::string& repository)
    : folder_(cache / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(cache / ".locks" / folder_.filename()) {}

std::optional<std::string> PretrainedCache::CommitOf(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit = ReadWholeFile(folder_ / "refs" / revision, kMaxRefBytes).value_or("");
  absl::StripAsciiWhitespace(&commit);
  if (!IsCommit(commit)) return std::nullopt;
  return commit;
}

bool PretrainedCache::KnownAbsent(const std::string& commit, const std::string& name) const {
  return Exists(folder_ / ".no_exist" / commit / name);
}

void PretrainedCache::NoteCommit(const std::string& revision, const std::string& commit) const {
  if (CommitOf(revision) != commit) WriteAtOnce(folder_ / "refs" / revision, commit).IgnoreError();
}

void PretrainedCache::NoteAbsent(const std::string& commit, const std::string& name) const {
  WriteAtOnce(folder_ / ".no_exist" / commit / name, "").IgnoreError();
}

absl::Status PretrainedCache::Add(const RemoteFile& file, const Remote& remote,
                                  const std::function<void()>& tick) const {
  const Path blob = folder_ / "blobs" / file.etag;
  const Path link = FolderOf(file.commit) / file.name;
  if (Exists(link)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(blob.parent_path()));
  RETURN_IF_ERROR(MakeFolders(link.parent_path()));
  ASSIGN_OR_RETURN(const File lock, AwaitLock(locks_ / (file.etag + ".lock"), tick));
  if (Exists(link)) return absl::OkStatus();
  if (!Exists(blob)) {
    const Path partial = blob.string() + ".incomplete";
    absl::Status stored = remote.Download(file, partial);
    if (stored.ok()) stored = Publish(partial, blob);
    // Where there are no locks, another process may have got there first.
    if (!stored.ok() && !Exists(blob)) return stored;
  }
  // A link whose blob had been deleted is either good again or in the way.
  if (Exists(link)) return absl::OkStatus();
  Discard(link);
  if (symlink(("../../blobs/" + file.etag).c_str(), link.c_str()) == 0) return absl::OkStatus();
  if (errno == EEXIST) return absl::OkStatus();
  // On a file system without links, the snapshot holds the file itself.
  if (errno == EPERM || errno == EOPNOTSUPP) return Rename(blob, link);
  return FileError(errno, "write", link);
}

}  // namespace regatta
