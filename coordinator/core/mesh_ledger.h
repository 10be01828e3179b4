// Between what a mesh's replicas report and what the coordinator stores.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/core/disk_op.h"

namespace regatta {

// `stored`, moved on to what the mesh reports. It still names the stored checkpoint and file. After
// a script's last round, it says that the scripts have yet to run to their end.
Progress WithReport(const Plan& plan, Progress stored, const v1::MeshProgress& report);

// A Refusal unless the report could be of this job.
absl::Status CheckReport(const Plan& plan, const v1::MeshProgress& report);

// Stores a checkpoint of a later round than `base`. A Refusal unless its lines lead there from it.
absl::StatusOr<Commit> CommitOfCheckpoint(const Plan& plan, const Progress& base,
                                          const v1::RecordRequest& request, Upload upload);

// For the job's events.
std::string DescribeReport(const Plan& plan, const Progress& live);

}  // namespace regatta
