// Whether a launch may go on from a checkpoint, or is another job.
#pragma once

#include <string>

#include "common/results/results_folder.h"
#include "worker/launch/checkpoint_record.h"

namespace regatta {

// The launch's claim to a results folder. The claim's key covers the job's length and batch_size,
// so results without checkpoints belong to exactly that job. A folder with checkpoints also belongs
// to any launch that has no OrderDifference from them, and whose end they have not passed.
Claimant ClaimantOf(const internal::LaunchOrder& order);

// The first setting that makes `own` another job than `stored`. Empty if there is none. The length
// may change within its unit, and the number of ranks may change. batch_size may change only under
// `ddp` and `fsdp` with pooled data, and only if the joined batch (of all the ranks together) stays
// the same. With `overwrite`, the length and batch_size must be exactly the same.
std::string JobDifference(const v1::JobSpec& stored, const v1::JobSpec& own, bool overwrite);
// Like JobDifference, and also compares the script, unless the order accepts edits.
std::string OrderDifference(const LaunchRecord& stored, const internal::LaunchOrder& own);
// Compares the job, the script if `own` has its digest, the data and the starting weights.
std::string LaunchDifference(const LaunchRecord& stored, const LaunchRecord& own, bool overwrite);

// If the checkpoint has trained more than all of `own`, by how much: "8 steps, and this job has
// only 4". Otherwise empty.
std::string DescribeOvershoot(const LaunchRecord& stored, const v1::JobSpec& own);

}  // namespace regatta
