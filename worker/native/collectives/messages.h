// Small messages between the ranks of a group. Each call waits for all the group's operations.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/native/collectives/group.h"

namespace regatta {

absl::StatusOr<int64_t> Largest(int64_t own, Group& group);
// Rank 0's answer, or its error, on every rank. The others' are ignored.
absl::StatusOr<std::string> FromFirstRank(const absl::StatusOr<std::string>& answer, Group& group);
// Every rank's, in order. None is longer than `longest`, which all give alike.
absl::StatusOr<std::vector<std::string>> FromAllRanks(const std::string& own, Group& group,
                                                      size_t longest = 250);

}  // namespace regatta
