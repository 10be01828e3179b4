#pragma once

#include "common/job/traits.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// Whether what the job's Python code prints, writes and raises stays at the site, as it may quote
// the site's data. A submitter chooses the partition, so that holds under any for the site's own
// code. A script that has travelled could send whatever it liked.
inline bool KeepsOutput(const v1::JobSpec& job, const internal::TrainerConfig& config) {
  return RunsUserCode(job) && config.min_rows() > 0 &&
         (IsLocal(job) || job.model().has_external() || job.model().script().has_name());
}

}  // namespace regatta
