// Chooses the cohort: the set of sites whose masked sum is opened. A site that has helped to open a
// sum is bound to that set of sites, because the difference of two sums would give an update away.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "common/privacy/masks.h"

namespace regatta {

struct Cohort {
  Slots sites;
  // Whether the sum is already bound to exactly these sites. If so, none of them may drop out
  // before its values have arrived.
  bool bound = false;
};

struct CohortRules {
  // The slots, with the most preferred first.
  std::vector<uint32_t> order;
  // `threshold` sites must help to open the sum. The sum must include at least `needed` sites, and
  // should include `quota`.
  size_t threshold = 0;
  size_t needed = 0;
  size_t quota = 0;
};

// `offers` maps each ready site to the set of sites that it is bound to. An empty set means that
// the site is free.
//
// The threshold is over half of all sites. So if that many sites are free, the sum has never been
// opened, and they may open it for any set. Otherwise the cohort must be an earlier set, enough of
// whose members are either bound to it or free. The set for which the sites were last asked to open
// the sum always qualifies, once all its members are back.
std::optional<Cohort> ChooseCohort(const std::map<uint32_t, Slots>& offers,
                                   const CohortRules& rules);

// The sites to wait for: the missing members of the set to which most offers are bound.
Slots AwaitedSites(const std::map<uint32_t, Slots>& offers);

}  // namespace regatta
