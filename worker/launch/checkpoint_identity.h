// Whether a launch may go on from a checkpoint, or is another job.
#pragma once

#include <string>

#include "common/results/results_folder.h"
#include "worker/launch/checkpoint_record.h"

namespace regatta {

// Its key covers the job's length and batch_size, so results alone belong to exactly that job. A
// folder with checkpoints also belongs to any launch that has no OrderDifference from them, and
// whose end they have not passed.
Claimant ClaimantOf(const internal::LaunchOrder& order);

// The first setting that makes `own` another job than `stored`. Empty if there is none. The length
// may change within its unit, and so may the ranks. batch_size may change only under `ddp` and
// `fsdp` with pooled data, and only if the joined batch stays the same. A launch that is told to
// `overwrite` goes on only from a job of exactly its length and batch_size.
std::string JobDifference(const v1::JobSpec& stored, const v1::JobSpec& own, bool overwrite);
// The same, and then the script, unless the order accepts edits.
std::string OrderDifference(const LaunchRecord& stored, const internal::LaunchOrder& own);
// The job, the script if `own` has its digest, the data and the starting weights.
std::string LaunchDifference(const LaunchRecord& stored, const LaunchRecord& own, bool overwrite);

// If the checkpoint has trained more than all of `own`, by how much: "8 steps, and this job has
// only 4". Otherwise empty.
std::string DescribeOvershoot(const LaunchRecord& stored, const v1::JobSpec& own);

}  // namespace regatta
