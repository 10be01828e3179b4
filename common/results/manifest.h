#pragma once

#include <map>
#include <string>

#include "common/base/file.h"

namespace regatta {

inline constexpr const char* kManifestFile = "regatta.json";

// What Regatta knows of a results folder. A job is named by a key. That is "job:ID" for a job on a
// coordinator, and otherwise "run:" or "launch:" followed by a digest of the job's settings.
struct Manifest {
  // The job that the folder belongs to, and the one whose results it holds. Either may be empty.
  std::string claimed_by;
  std::string results_of;
  // A digest of what those results were trained on.
  std::string data;
  // From the path of each file that Regatta wrote to its size and CRC-32. While results are being
  // replaced, a path has the old file's and the new one's.
  std::multimap<std::string, std::string> files;

  // Results of format 1 have no manifest, and get one from their summary and job.
  static absl::StatusOr<Manifest> Read(const Path& folder);
  // Removes the file if there is nothing to say.
  absl::Status Write(const Path& folder) const;

  absl::Status Add(const Path& folder, const Path& name);
  // Whether the file is there, and is still as Regatta wrote it.
  bool Wrote(const Path& folder, const Path& name) const;
};

}  // namespace regatta
