#include "coordinator/core/cohort.h"

#include <algorithm>

namespace regatta {
namespace {

// The sets that the offers are bound to, starting with the set that has the most offers.
std::vector<Slots> BoundSets(const std::map<uint32_t, Slots>& offers) {
  std::map<Slots, int> votes;
  std::vector<Slots> sets;
  for (const auto& [slot, bound] : offers) {
    if (!bound.empty() && votes[bound]++ == 0) sets.push_back(bound);
  }
  std::ranges::stable_sort(sets, std::greater(), [&](const Slots& set) { return votes.at(set); });
  return sets;
}

}  // namespace

std::optional<Cohort> ChooseCohort(const std::map<uint32_t, Slots>& offers,
                                   const CohortRules& rules) {
  for (const Slots& set : BoundSets(offers)) {
    const auto helps = [&](uint32_t slot) {
      return offers.at(slot).empty() || offers.at(slot) == set;
    };
    if (std::ranges::all_of(set, [&](uint32_t slot) { return offers.contains(slot); }) &&
        std::cmp_greater_equal(std::ranges::count_if(set, helps), rules.threshold))
      return Cohort{set, /*bound=*/true};
  }
  Cohort free;
  for (const uint32_t slot : rules.order) {
    if (free.sites.size() < rules.quota && offers.contains(slot) && offers.at(slot).empty())
      free.sites.insert(slot);
  }
  if (free.sites.size() < std::max(rules.needed, rules.threshold)) return std::nullopt;
  return free;
}

Slots AwaitedSites(const std::map<uint32_t, Slots>& offers) {
  for (Slots set : BoundSets(offers)) {
    std::erase_if(set, [&](uint32_t slot) { return offers.contains(slot); });
    if (!set.empty()) return set;
  }
  return {};
}

}  // namespace regatta
