#pragma once

#include "common/job/traits.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// Whether the output, files and exceptions of the job's Python code must stay at the site, as they
// may quote the site's data. For the site's own code this holds under any partition, because the
// submitter chooses the partition. A script that came with the job could send whatever it liked
// anyway.
inline bool KeepsOutput(const v1::JobSpec& job, const internal::TrainerConfig& config) {
  return RunsUserCode(job) && config.min_rows() > 0 &&
         (IsLocal(job) || job.model().has_external() || job.model().script().has_name());
}

}  // namespace regatta
