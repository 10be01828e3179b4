// Notices data and weights that are changed while a job goes on reading them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/base/file.h"

namespace regatta {

// Watches a file that stays open or mapped. Call this before the file is first read. If a mapped
// file is cut short, the process then ends with a message that names it, and not with a bare
// SIGBUS. That is why there is one list for the whole process. Only the main thread may call these
// three functions.
absl::Status WatchFile(const Path& path);
void ForgetWatchedFiles();
// Returns Internal, naming the file, if a watched file has been written to. The process must then
// load its data again, which shows whether the data has really changed.
absl::Status CheckWatchedFiles();

// Notices changes to files that are opened again for each sample. Thread-safe.
class StampedFiles {
 public:
  explicit StampedFiles(const std::vector<Path>& files);

  const std::string& operator[](size_t i) const { return paths_[i]; }
  // Returns the same error as CheckWatchedFiles if the file is no longer the one that was listed.
  absl::Status Check(size_t i) const;

 private:
  // A Path takes several times the memory of its text.
  std::vector<std::string> paths_;
  std::vector<uint64_t> stamps_;
};

}  // namespace regatta
