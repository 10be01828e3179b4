#include "worker/launch/slurm_lists.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxNodes = 1 << 16;

}  // namespace

absl::StatusOr<std::string> FirstHost(std::string_view nodes) {
  absl::Status malformed =
      absl::InvalidArgumentError(Quoted(nodes) + " is not a list such as node[01-03,07].");
  std::string host;
  for (size_t at = 0; at < nodes.size() && nodes[at] != ','; ++at) {
    if (nodes[at] == ']') return malformed;
    if (nodes[at] != '[') {
      host += nodes[at];
      continue;
    }
    const std::string_view rest = nodes.substr(at + 1);
    const std::string_view number = rest.substr(0, rest.find_first_of(",-]"));
    at = nodes.find(']', at);
    if (at == std::string_view::npos || number.empty() ||
        !std::ranges::all_of(number, absl::ascii_isdigit)) {
      return malformed;
    }
    host += number;
  }
  if (host.empty()) return malformed;
  return host;
}

absl::StatusOr<std::vector<uint32_t>> ExpandCounts(std::string_view counts) {
  std::vector<uint32_t> expanded;
  for (const std::string_view entry : absl::StrSplit(counts, ',')) {
    const size_t bracket = std::min(entry.find('('), entry.size());
    std::string_view times = bracket == entry.size() ? "(x1)" : entry.substr(bracket);
    uint32_t count = 0;
    uint32_t repeats = 0;
    if (!absl::SimpleAtoi(entry.substr(0, bracket), &count) || !absl::ConsumePrefix(&times, "(x") ||
        !absl::ConsumeSuffix(&times, ")") || !absl::SimpleAtoi(times, &repeats) || repeats == 0 ||
        expanded.size() + repeats > kMaxNodes) {
      return absl::InvalidArgumentError(Quoted(counts) + " is not a list such as 2(x3),1.");
    }
    expanded.insert(expanded.end(), repeats, count);
  }
  return expanded;
}

}  // namespace regatta
