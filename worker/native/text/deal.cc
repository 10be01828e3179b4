#include "worker/native/text/deal.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

using Sizes = std::array<uint64_t, 3>;

absl::StatusOr<Sizes> SplitSizes(uint64_t count, std::string_view noun, std::string_view client,
                                 const DealOptions& options) {
  const auto part = [&](double share) -> uint64_t {
    return share == 0 ? 0 : std::max(1.0, std::round(share * static_cast<double>(count)));
  };
  const uint64_t valid = part(options.valid);
  const uint64_t test = part(options.test);
  if (valid + test < count) return Sizes{count - valid - test, valid, test};
  return absl::InvalidArgumentError(absl::StrCat(
      "client ", client, " has ", Counted(count, noun),
      ", which leaves none to train on. Add text, use fewer clients, or set --valid and --test "
      "lower or to 0."));
}

// Makes one client for each label, with all its documents in the train split for now.
std::vector<ClientShare> ByLabel(const DocumentsByLabel& documents) {
  std::vector<ClientShare> clients;
  std::map<std::string, double> numbers;
  for (const auto& [label, spans] : documents) {
    clients.push_back({label, {spans}});
    if (double value = 0; absl::SimpleAtod(label, &value) && std::isfinite(value)) {
      numbers[label] = value;
    }
  }
  if (numbers.size() == clients.size()) {
    std::ranges::sort(clients, {}, [&](const ClientShare& client) {
      return std::pair(numbers[client.label], std::string_view(client.label));
    });
  }
  return clients;
}

std::vector<ClientShare> InTurn(const DocumentsByLabel& documents, uint32_t count) {
  std::vector<ClientShare> clients(count);
  for (size_t turn = 0; const auto& [label, spans] : documents) {
    for (const TokenSpan& span : spans) clients[turn++ % count].splits[0].push_back(span);
  }
  return clients;
}

}  // namespace

absl::StatusOr<std::vector<ClientShare>> DealDocuments(const DocumentsByLabel& documents,
                                                       const DealOptions& options) {
  std::vector<ClientShare> clients =
      options.clients == 0 ? ByLabel(documents) : InTurn(documents, options.clients);
  for (size_t i = 0; i < clients.size(); ++i) {
    ClientShare& client = clients[i];
    const std::vector<TokenSpan> spans = std::exchange(client.splits[0], {});
    const std::string name = options.clients == 0 ? Quoted(client.label) : absl::StrCat(i);
    ASSIGN_OR_RETURN(const Sizes sizes, SplitSizes(spans.size(), "document", name, options));
    std::vector<uint8_t> splits;
    for (size_t split = 0; split < sizes.size(); ++split) {
      splits.insert(splits.end(), sizes[split], split);
    }
    Random(options.seed, Stream::kHoldout, {i}).Shuffle(splits);
    for (size_t j = 0; j < spans.size(); ++j) client.splits[splits[j]].push_back(spans[j]);
  }
  return clients;
}

absl::StatusOr<std::vector<ClientShare>> DealRuns(uint64_t tokens, const DealOptions& options) {
  std::vector<ClientShare> clients(options.clients);
  uint64_t begin = 0;
  for (size_t i = 0; i < clients.size(); ++i) {
    const uint64_t count = tokens * (i + 1) / clients.size() - begin;
    ASSIGN_OR_RETURN(const Sizes sizes, SplitSizes(count, "token", absl::StrCat(i), options));
    for (size_t split = 0; split < sizes.size(); begin += sizes[split++]) {
      if (sizes[split] > 0) clients[i].splits[split] = {{begin, sizes[split]}};
    }
  }
  return clients;
}

}  // namespace regatta
