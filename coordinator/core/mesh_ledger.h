// Between what a mesh's replicas report and what the coordinator stores.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/core/disk_op.h"

namespace regatta {

// `stored`, moved on to what the mesh reports. It still names the stored checkpoint and file.
Progress WithReport(const v1::JobSpec& spec, Progress stored, const v1::MeshProgress& report);

// A Refusal unless the report could be of this job.
absl::Status CheckReport(const v1::JobSpec& spec, const v1::MeshProgress& report);

// Stores a checkpoint of a later round than `base`. A Refusal unless its lines lead there from it.
absl::StatusOr<Commit> CommitOfCheckpoint(const v1::JobSpec& spec, const Progress& base,
                                          const v1::RecordRequest& request, Upload upload);

// For the job's events.
std::string DescribeReport(const v1::JobSpec& spec, const Progress& live);

}  // namespace regatta
