#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/file.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// An empty file in a job's private folder. It is there from the sending of a script's files until a
// script starts again, which may write others.
inline constexpr std::string_view kOutputsSentMarker = "outputs-sent";

// What jobs leave in a worker's state folder: one snapshot, a private folder for each script and
// each `personalized` job, and what scripts have written. The last stays unless this very process
// sent it, no script has started since, and the coordinator has stored it.
class JobFiles {
 public:
  explicit JobFiles(const internal::TrainerConfig& config)
      : snapshot_(config.snapshot_path()),
        folders_(config.private_dir()),
        outputs_(config.outputs_dir()),
        incarnation_(config.incarnation()) {}

  // The worker's job is now this one, or none. Another's snapshot goes.
  void SwitchTo(const std::string& job_id) const;
  // The jobs that it has files of.
  std::vector<std::string> List() const;
  void Release(const v1::JobRelease& release) const;

 private:
  // Holds the id of the snapshot's job.
  Path Label() const { return folders_ / ".snapshot-job"; }
  std::string JobOfSnapshot() const;

  Path snapshot_;
  Path folders_;
  Path outputs_;
  uint64_t incarnation_;
};

}  // namespace regatta
