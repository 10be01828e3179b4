// What rounds with Gaussian noise cost in differential privacy.
//
// A round whose noise is z times the most that one site can add has the cost 1 / z², and the costs
// of all rounds add up. Their sum is μ² of Gaussian differential privacy (Dong, Roth and Su, 2022),
// which gives the exact epsilon for any delta. No credit is taken for sampling the sites.
#pragma once

#include <cstdint>

#include "regatta/v1/job.pb.h"

namespace regatta {

inline constexpr double kDefaultDelta = 1e-5;

double CostOfRound(const v1::Privacy::Differential& settings);
double EpsilonOf(double cost, double delta);

// Whether that many rounds stay within the job's `max_epsilon`. True if it has none.
bool AffordsRounds(const v1::JobSpec& job, uint64_t rounds);
v1::PrivacySpent SpentBy(const v1::JobSpec& job, uint64_t rounds);

// The standard deviation of the noise. Under secure aggregation each site adds this much, so that
// even the fewest sites whose sum can be opened add up to the job's noise. Otherwise the
// coordinator adds it.
double NoiseDeviation(const v1::JobSpec& job);

}  // namespace regatta
