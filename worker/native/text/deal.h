// Decides which tokens go to which client's train, valid and test files.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace regatta {

inline constexpr std::array<std::string_view, 3> kSplitNames = {"train", "valid", "test"};

// A run of tokens in the stream of all of them.
struct TokenSpan {
  uint64_t begin = 0;
  uint64_t size = 0;
};

using DocumentsByLabel = std::map<std::string, std::vector<TokenSpan>>;

struct ClientShare {
  std::string label;
  // The spans of each split of kSplitNames, in the order of the input file.
  std::array<std::vector<TokenSpan>, 3> splits = {};
};

struct DealOptions {
  // Zero means one client for each label.
  uint32_t clients = 0;
  double valid = 0;
  double test = 0;
  uint64_t seed = 0;
};

// Deals whole documents, and the seed chooses each client's held-out ones. Labels are sorted,
// numerically if all are numbers. InvalidArgument unless every split with a share gets something.
absl::StatusOr<std::vector<ClientShare>> DealDocuments(const DocumentsByLabel& documents,
                                                       const DealOptions& options);
// Deals a single document: each client gets a consecutive run of tokens, which is cut into runs for
// the splits.
absl::StatusOr<std::vector<ClientShare>> DealRuns(uint64_t tokens, const DealOptions& options);

}  // namespace regatta
