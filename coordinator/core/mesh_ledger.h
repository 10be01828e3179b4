// Turns what a mesh's replicas report into what the coordinator stores.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/core/disk_op.h"

namespace regatta {

// Returns `stored`, updated with what the mesh reports. The result still names the stored
// checkpoint and file. After a script's last round, it also says that the scripts have yet to run
// to their end.
Progress WithReport(const Plan& plan, Progress stored, const v1::MeshProgress& report);

// A Refusal unless the report could be of this job.
absl::Status CheckReport(const Plan& plan, const v1::MeshProgress& report);

// The commit that stores a checkpoint of a later round than `base`. Returns a Refusal unless the
// request's metrics account for the rounds and samples from `base` to that round.
absl::StatusOr<Commit> CommitOfCheckpoint(const Plan& plan, const Progress& base,
                                          const v1::RecordRequest& request, Upload upload);

// Describes the mesh's progress in a line, for the job's log.
std::string DescribeReport(const Plan& plan, const Progress& live);

}  // namespace regatta
