#include "worker/native/data/watched_files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "absl/base/no_destructor.h"
#include "absl/hash/hash.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

struct WatchedFile {
  File file;
  uint64_t stamp;
  // The error message, which is made in advance because a signal handler cannot make one.
  std::string last_line;
};

std::vector<WatchedFile>& Watched() {
  static absl::NoDestructor<std::vector<WatchedFile>> files;
  return *files;
}

uint64_t StampOf(const struct stat& facts) {
  return absl::HashOf(facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec);
}

uint64_t StampOf(const File& file) {
  struct stat facts{};
  return fstat(file.descriptor(), &facts) == 0 ? StampOf(facts) : 0;
}

uint64_t StampOf(const std::string& path) {
  struct stat facts{};
  return stat(path.c_str(), &facts) == 0 ? StampOf(facts) : 0;
}

absl::Status HasChanged(const std::string& path) {
  return absl::InternalError(Printable(path) +
                             " changed while the job was reading it. Put it back, and go on.");
}

void OnBusError(int number) {
  for (const WatchedFile& watched : Watched()) {
    if (StampOf(watched.file) == watched.stamp) continue;
    _exit(write(STDERR_FILENO, watched.last_line.data(), watched.last_line.size()) > 0 ? 1 : 2);
  }
  // No watched file has changed. The faulting access is repeated, and ends the process in the usual
  // way.
  std::signal(number, SIG_DFL);
}

}  // namespace

absl::Status WatchFile(const Path& path) {
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  const uint64_t stamp = StampOf(file);
  Watched().push_back(
      {std::move(file), stamp, "error: " + std::string(HasChanged(path).message()) + "\n"});
  std::signal(SIGBUS, OnBusError);
  return absl::OkStatus();
}

void ForgetWatchedFiles() { Watched().clear(); }

absl::Status CheckWatchedFiles() {
  for (const WatchedFile& watched : Watched()) {
    if (StampOf(watched.file) != watched.stamp) return HasChanged(watched.file.path());
  }
  return absl::OkStatus();
}

StampedFiles::StampedFiles(const std::vector<Path>& files) : paths_(files.begin(), files.end()) {
  stamps_.reserve(paths_.size());
  for (const std::string& path : paths_) stamps_.push_back(StampOf(path));
}

absl::Status StampedFiles::Check(size_t i) const {
  return StampOf(paths_[i]) == stamps_[i] ? absl::OkStatus() : HasChanged(paths_[i]);
}

}  // namespace regatta
