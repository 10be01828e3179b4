#include "common/job/privacy_budget.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace regatta {
namespace {

// The logarithm of the standard normal distribution function, also where that underflows.
double LogNormalBelow(double x) {
  if (x > -35) return std::log(std::erfc(-x / std::numbers::sqrt2) / 2);
  return -x * x / 2 - std::log(-x * std::sqrt(2 * std::numbers::pi)) + std::log1p(-1 / (x * x));
}

double DeltaAt(double epsilon, double mu) {
  return std::exp(LogNormalBelow(mu / 2 - epsilon / mu)) -
         std::exp(epsilon + LogNormalBelow(-mu / 2 - epsilon / mu));
}

}  // namespace

double CostOfRound(const v1::Privacy::Differential& settings) {
  return 1 / (settings.noise_multiplier() * settings.noise_multiplier());
}

double EpsilonOf(double cost, double delta) {
  const double mu = std::sqrt(cost);
  if (cost == 0 || DeltaAt(0, mu) <= delta) return 0;
  double low = 0;
  double high = cost / 2 + mu * std::sqrt(-2 * std::log(delta));
  for (int i = 0; i < 50; ++i) {
    const double middle = (low + high) / 2;
    (DeltaAt(middle, mu) <= delta ? high : low) = middle;
  }
  return high;
}

bool AffordsRounds(const v1::JobSpec& job, uint64_t rounds) {
  const v1::Privacy::Differential& settings = job.privacy().differential();
  return !settings.has_max_epsilon() ||
         EpsilonOf(static_cast<double>(rounds) * CostOfRound(settings), settings.delta()) <=
             settings.max_epsilon();
}

v1::PrivacySpent SpentBy(const v1::JobSpec& job, uint64_t rounds) {
  const v1::Privacy::Differential& settings = job.privacy().differential();
  v1::PrivacySpent spent;
  spent.set_epsilon(
      EpsilonOf(static_cast<double>(rounds) * CostOfRound(settings), settings.delta()));
  spent.set_delta(settings.delta());
  spent.set_rounds(rounds);
  spent.set_exhausted(!AffordsRounds(job, rounds + 1));
  return spent;
}

double NoiseDeviation(const v1::JobSpec& job) {
  const v1::Privacy::Differential& settings = job.privacy().differential();
  const uint32_t adders = std::max(1U, job.privacy().secure_aggregation().threshold());
  return settings.noise_multiplier() * settings.clip_norm() / std::sqrt(adders);
}

}  // namespace regatta
