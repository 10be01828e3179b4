// The compressed lists in Slurm's variables. Errors are InvalidArgument.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace regatta {

// The first host of a list: "node[01-03,07],gpu5" gives node01.
absl::StatusOr<std::string> FirstHost(std::string_view nodes);

// "2(x3),1" is {2, 2, 2, 1}.
absl::StatusOr<std::vector<uint32_t>> ExpandCounts(std::string_view counts);

}  // namespace regatta
