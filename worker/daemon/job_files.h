#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/file.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// An empty file in a job's private folder. It exists from the time when a script's output files are
// sent until a script starts again, since that script may write more files.
inline constexpr std::string_view kOutputsSentMarker = "outputs-sent";

// The files that jobs leave in a worker's state folder: one snapshot, a private folder for each
// script and each `personalized` job, and scripts' output. Output is removed only if this very
// process sent it, no script has started since, and the coordinator has stored it.
class JobFiles {
 public:
  explicit JobFiles(const internal::TrainerConfig& config)
      : snapshot_(config.snapshot_path()),
        folders_(config.private_dir()),
        outputs_(config.outputs_dir()),
        incarnation_(config.incarnation()) {}

  // Notes that the worker now has this job, or none if the id is empty. Removes another job's
  // snapshot.
  void SwitchTo(const std::string& job_id) const;
  // The ids of the jobs that have files here.
  std::vector<std::string> List() const;
  void Release(const v1::JobRelease& release) const;

 private:
  // The file that holds the id of the snapshot's job.
  Path Label() const { return folders_ / ".snapshot-job"; }
  std::string JobOfSnapshot() const;

  Path snapshot_;
  Path folders_;
  Path outputs_;
  uint64_t incarnation_;
};

}  // namespace regatta
