#pragma once

#include "coordinator/cli/coordinator_client.h"

namespace regatta {

// Puts a job's results together in `folder`, which exists. If the request names no round, the best
// round is written to best/ as well, unless it is the latest round.
absl::StatusOr<v1::DownloadHeader> StageResults(const CoordinatorClient& client,
                                                const v1::DownloadRequest& request,
                                                const Path& folder);

}  // namespace regatta
