#pragma once

#include <string>

#include "coordinator/cli/coordinator_client.h"

namespace regatta {

// Shows a job's progress on stderr until it ends, and gives its last status. A terminal gets a line
// that updates in place; anything else gets one every few seconds. With `rounds_only`, it leaves
// out what happens to workers, and failures.
absl::StatusOr<v1::JobStatus> FollowJob(const CoordinatorClient& client, const std::string& job_id,
                                        Canceller& canceller, bool rounds_only = false);

// OK if the job succeeded; otherwise its state and reason.
absl::Status OutcomeOf(const v1::JobStatus& status);

}  // namespace regatta
