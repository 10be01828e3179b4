// Notices data and weights that are changed while a job goes on reading them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/base/file.h"

namespace regatta {

// For a file that stays open or mapped. Call it before the file is first read. If a mapped one is
// cut short, the process then ends with a message that names it, and not with a bare SIGBUS. That
// is why the list is the whole process's. Only the main thread may call these three.
absl::Status WatchFile(const Path& path);
void ForgetWatchedFiles();
// Internal, naming the file, if one has been written to since. The process must then load its data
// again, which shows whether that has really changed.
absl::Status CheckWatchedFiles();

// For files that are opened again for each sample. Thread-safe.
class StampedFiles {
 public:
  explicit StampedFiles(const std::vector<Path>& files);

  const std::string& operator[](size_t i) const { return paths_[i]; }
  // The same error, if the file is no longer the one that was listed.
  absl::Status Check(size_t i) const;

 private:
  // A Path takes several times the memory of its text.
  std::vector<std::string> paths_;
  std::vector<uint64_t> stamps_;
};

}  // namespace regatta
