// Which sites a masked sum can be opened for, given the sets to which they have bound it before.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "common/privacy/masks.h"

namespace regatta {

struct Cohort {
  Slots sites;
  // The sum is bound to just these, so none of them may drop out before its values are in.
  bool bound = false;
};

struct CohortRules {
  // In the order in which they are preferred.
  std::vector<uint32_t> order;
  // How many sites must help to open the sum, how many it must be of, and how many are wanted.
  size_t threshold = 0;
  size_t needed = 0;
  size_t quota = 0;
};

// `offers` has each site that is ready, with the survivors that it is bound to, if any.
//
// The threshold is over half of all sites. So if that many are free, the sum has never been opened,
// and they may open it for any set. Otherwise it takes a set to which enough of its own members are
// bound or free. The set that sites were last asked to open for is always one, once all of it is
// back.
std::optional<Cohort> ChooseCohort(const std::map<uint32_t, Slots>& offers,
                                   const CohortRules& rules);

// The sites that are not among the offers, of the set to which most of the offers are bound.
Slots AwaitedSites(const std::map<uint32_t, Slots>& offers);

}  // namespace regatta
