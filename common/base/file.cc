#include "common/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

bool MeansNoLocks(int error) { return error == ENOSYS || error == ENOLCK || error == EOPNOTSUPP; }

// Gives an errno, or zero. Some network file systems have only fcntl's kind of lock.
int LockDescriptor(int fd, bool wait) {
  if (TEMP_FAILURE_RETRY(flock(fd, LOCK_EX | (wait ? 0 : LOCK_NB))) == 0) return 0;
  if (!MeansNoLocks(errno)) return errno;
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (TEMP_FAILURE_RETRY(fcntl(fd, wait ? F_OFD_SETLKW : F_OFD_SETLK, &whole)) == 0) return 0;
  return errno == EACCES ? EWOULDBLOCK : errno;
}

}  // namespace

absl::Status FileError(int error, std::string_view action, const Path& path) {
  const std::string message = absl::StrCat("cannot ", action, " ", Printable(path.string()), ": ",
                                           std::generic_category().message(error));
  if (error == ENOSPC || error == EDQUOT) return absl::ResourceExhaustedError(message);
  if (error == EMFILE || error == ENFILE || error == ENOMEM || error == EAGAIN)
    return absl::UnavailableError(message);
  if (error == ENOSYS) return absl::UnimplementedError(message);
  if (error == ENOENT) return absl::NotFoundError(message);
  return absl::InternalError(message);
}

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

absl::StatusOr<File> File::Open(const Path& path, int flags, unsigned mode) {
  Descriptor fd(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!fd.valid()) return FileError(errno, (flags & O_CREAT) != 0 ? "write" : "read", path);
  return File(std::move(fd), path);
}

absl::StatusOr<File> File::OpenToRead(const Path& path) { return Open(path, O_RDONLY); }

absl::StatusOr<File> File::Create(const Path& path) {
  return Open(path, O_WRONLY | O_CREAT | O_TRUNC);
}

absl::StatusOr<File> File::CreatePrivate(const Path& path) {
  return Open(path, O_WRONLY | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
}

absl::StatusOr<File> File::OpenLocked(const Path& path, bool wait) {
  ASSIGN_OR_RETURN(File file, Open(path, O_RDWR | O_CREAT));
  const int error = LockDescriptor(file.descriptor(), wait);
  if (error == 0) return file;
  if (MeansNoLocks(error)) {
    static std::atomic<bool> warned = false;
    if (!warned.exchange(true)) {
      LogWarning("going on without a lock on ", path.string(),
                 ", since its file system has none. Keep other processes out of that folder.");
    }
    return file;
  }
  if (error != EWOULDBLOCK) return FileError(error, "lock", path);
  return absl::FailedPreconditionError(absl::StrCat("another process holds ", path.string()));
}

absl::Status File::ReadAt(uint64_t offset, std::span<char> out) const {
  while (!out.empty()) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(offset)));
    if (got < 0) return FileError(errno, "read", path_);
    if (got == 0) return absl::DataLossError(absl::StrCat(path_.string(), " is truncated"));
    out = out.subspan(got);
    offset += got;
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(
        pwrite(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (put < 0) return FileError(errno, "write", path_);
    bytes.remove_prefix(put);
    offset += put;
  }
  return absl::OkStatus();
}

absl::Status File::Reserve(uint64_t bytes) {
  const int error = posix_fallocate(fd_.get(), 0, static_cast<off_t>(bytes));
  return error == 0 ? absl::OkStatus() : FileError(error, "write", path_);
}

absl::StatusOr<uint64_t> File::Size() const {
  struct stat facts{};
  if (fstat(fd_.get(), &facts) != 0) return FileError(errno, "read", path_);
  return facts.st_size;
}

bool File::InPlace() const {
  struct stat held{};
  struct stat named{};
  return fstat(fd_.get(), &held) == 0 && stat(path_.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

ScratchPath::~ScratchPath() { Discard(path_); }

absl::StatusOr<std::string> ReadWholeFile(const Path& path, size_t limit) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  std::string contents;
  std::array<char, 1 << 16> buffer{};
  while (contents.size() <= limit) {
    const ssize_t got = TEMP_FAILURE_RETRY(read(file.descriptor(), buffer.data(), buffer.size()));
    if (got < 0) return FileError(errno, "read", path);
    if (got == 0) return contents;
    contents.append(buffer.data(), got);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(path.string(), " is larger than the limit of ", FormatBytes(limit)));
}

absl::Status WriteWholeFile(const Path& path, std::string_view contents) {
  ASSIGN_OR_RETURN(File file, File::Create(path));
  return file.WriteAt(0, contents);
}

absl::Status MakeFolders(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  return error ? FileError(error.value(), "create the folder", path) : absl::OkStatus();
}

absl::Status MakePrivateFolders(const Path& path) {
  Path so_far;
  for (const Path& part : path) {
    so_far /= part;
    if (!Exists(so_far) && mkdir(so_far.c_str(), S_IRWXU) != 0 && errno != EEXIST)
      return FileError(errno, "create the folder", so_far);
  }
  return MakeFolders(path);
}

void MakePrivate(const Path& path) {
  using std::filesystem::perms;
  // Not every file system has permissions.
  std::error_code ignored;
  std::filesystem::permissions(path, perms::group_all | perms::others_all,
                               std::filesystem::perm_options::remove, ignored);
}

std::vector<Path> EntriesOf(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error);
       !error && next != std::default_sentinel; next.increment(error))
    entries.push_back(next->path());
  std::ranges::sort(entries);
  return entries;
}

bool SameFile(const Path& a, const Path& b) {
  std::error_code absent;
  return std::filesystem::equivalent(a, b, absent);
}

bool LiesWithin(const Path& path, const Path& folder) {
  const Path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

absl::Status Rename(const Path& from, const Path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : FileError(errno, "write", to);
}

absl::Status Sync(const Path& path) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  return fsync(file.descriptor()) == 0 ? absl::OkStatus() : FileError(errno, "sync", path);
}

absl::Status Publish(const Path& from, const Path& to) {
  RETURN_IF_ERROR(Sync(from));
  RETURN_IF_ERROR(Rename(from, to));
  return Sync(to.has_parent_path() ? to.parent_path() : ".");
}

void Discard(const Path& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

bool Exists(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

Path UserFolder(const char* variable, const char* fallback) {
  const char* base = std::getenv(variable);
  if (base != nullptr && *base != '\0') return Path(base) / "regatta";
  const char* home = std::getenv("HOME");
  return Path(home != nullptr && *home != '\0' ? home : ".") / fallback / "regatta";
}

}  // namespace regatta
