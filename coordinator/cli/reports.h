// Statuses as people read them. Every result ends with a newline, unless it says otherwise.
#pragma once

#include <string>

#include "regatta/v1/coordinator.pb.h"

namespace regatta {

std::string FormatStatus(const v1::JobStatus& status);
std::string FormatJobs(const v1::ListJobsResponse& jobs);
std::string FormatWorkers(const v1::ListWorkersResponse& workers);
// A line for each reason for which GPUs take the plain path, with the workers that give it.
std::string FormatPlainReasons(const v1::ListWorkersResponse& workers);
// A line on the shards and evaluations that the job's result lacks. Empty if it lacks none.
std::string FormatLeftOut(const v1::JobStatus& status);
// A line on what failures have cost the job. Empty if it has had none.
std::string FormatFaults(const v1::JobStatus& status);
std::string FormatEntry(const v1::LogEntry& entry);
std::string FormatEntry(const v1::AuditEntry& entry);

// What the job is doing, in one line without a newline: "2 of 3 rounds done, 40 s left; ...".
std::string FormatActivity(const v1::JobStatus& status);

}  // namespace regatta
