// `"init_from": "job:ID"`: a new job's starting weights, from another job of this coordinator.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/storage/store.h"

namespace regatta {

// A parsed "job:ID", which may be followed by /best or /client_N. Those are the folders in which
// the model would lie in that job's results.
struct JobReference {
  // An id, a name or the start of an id.
  std::string job;
  bool best = false;
  std::optional<uint32_t> client;

  static absl::StatusOr<JobReference> Parse(std::string_view init_from);
  std::string ToString() const;
};

// Writes the model of `round`, a round of the job `source`, to `out` in the form in which a user
// would upload it for `job`. The new job's own `files` follow the model. InvalidArgument if `job`
// cannot start from that model.
absl::Status WriteStart(const JobReference& reference, const v1::JobSpec& source,
                        Store::OpenRound round, const v1::JobSpec& job,
                        const std::optional<Path>& files, const Path& out);

}  // namespace regatta
