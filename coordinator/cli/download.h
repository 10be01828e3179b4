#pragma once

#include "coordinator/cli/client.h"

namespace regatta {

// Writes a job's results into `folder`, and gives the status of the round that they are of. Files
// that are there already are replaced only once all the new ones are whole.
absl::StatusOr<v1::JobStatus> DownloadResults(const Client& client,
                                              const v1::DownloadRequest& request,
                                              const Path& folder);

}  // namespace regatta
