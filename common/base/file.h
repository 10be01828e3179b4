// Files, with errors that name the path. A full disk or quota is ResourceExhausted, and nothing
// else here is. A shortage of open files or of memory is Unavailable.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace regatta {

using Path = std::filesystem::path;

// The status for the errno `error`, raised while doing `action` to `path`.
absl::Status FileError(int error, std::string_view action, const Path& path);

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  // Gives up the descriptor, which the caller must then close.
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

class File {
 public:
  static absl::StatusOr<File> OpenToRead(const Path& path);
  // Truncates what is there.
  static absl::StatusOr<File> Create(const Path& path);
  // A new file, which nobody but its owner can open at any time.
  static absl::StatusOr<File> CreatePrivate(const Path& path);
  // Holds an exclusive lock until destroyed. Unless `wait`, a held lock is FailedPrecondition.
  // Where the file system has no locks, it warns and holds none.
  static absl::StatusOr<File> OpenLocked(const Path& path, bool wait);

  // DataLoss if the file ends first.
  absl::Status ReadAt(uint64_t offset, std::span<char> out) const;
  absl::Status WriteAt(uint64_t offset, std::string_view bytes);
  // Claims disk space for the first `bytes`, so that a full disk shows before the writing.
  absl::Status Reserve(uint64_t bytes);
  absl::StatusOr<uint64_t> Size() const;

  // Whether its path still leads to this file, and not to another or to none.
  bool InPlace() const;
  const Path& path() const { return path_; }
  int descriptor() const { return fd_.get(); }

 private:
  static absl::StatusOr<File> Open(const Path& path, int flags, unsigned mode = 0666);
  File(Descriptor fd, Path path) : fd_(std::move(fd)), path_(std::move(path)) {}

  Descriptor fd_;
  Path path_;
};

// Removes a file or a folder when destroyed, unless it has been moved away by then.
class ScratchPath {
 public:
  explicit ScratchPath(Path path) : path_(std::move(path)) {}
  ScratchPath(const ScratchPath&) = delete;
  ScratchPath& operator=(const ScratchPath&) = delete;
  ~ScratchPath();

  const Path& path() const { return path_; }

 private:
  Path path_;
};

// Works on pipes too. InvalidArgument beyond `limit` bytes.
absl::StatusOr<std::string> ReadWholeFile(const Path& path, size_t limit);
absl::Status WriteWholeFile(const Path& path, std::string_view contents);
absl::Status MakeFolders(const Path& path);
// Like MakeFolders, but only their owner may enter the folders that it makes.
absl::Status MakePrivateFolders(const Path& path);
// Removes all permissions of the group and of others from a file or folder.
void MakePrivate(const Path& path);
// Sorted. Empty if the folder cannot be read.
std::vector<Path> EntriesOf(const Path& folder);
// Whether both exist, and are one file or folder.
bool SameFile(const Path& a, const Path& b);
// Whether `path` is `folder` or below it. It goes by their spelling, and follows no links.
bool LiesWithin(const Path& path, const Path& folder);
absl::Status Rename(const Path& from, const Path& to);
// Flushes a file, or a folder's entries, to the disk.
absl::Status Sync(const Path& path);
// Syncs `from`, renames it, and syncs the folder: `to` is then whole even after a power cut.
absl::Status Publish(const Path& from, const Path& to);
// Removes a file or folder if it can.
void Discard(const Path& path);
bool Exists(const Path& path);

// `$variable/regatta`, or else `$HOME/fallback/regatta`, as in the XDG base directory rules.
Path UserFolder(const char* variable, const char* fallback);

}  // namespace regatta
