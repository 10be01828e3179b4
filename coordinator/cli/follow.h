#pragma once

#include <string>

#include "coordinator/cli/client.h"

namespace regatta {

// Shows a job's progress on stderr until it ends, and gives its last status. A terminal gets a line
// that updates in place; anything else gets one every few seconds.
absl::StatusOr<v1::JobStatus> FollowJob(const Client& client, const std::string& job_id,
                                        Canceller& canceller);

// OK if the job succeeded; otherwise its state and reason.
absl::Status OutcomeOf(const v1::JobStatus& status);

}  // namespace regatta
