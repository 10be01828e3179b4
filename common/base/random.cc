#include "common/base/random.h"

#include <cmath>
#include <numbers>
#include <random>

#include "absl/numeric/int128.h"

namespace regatta {
namespace {

constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15;

}  // namespace

Random::Random(uint64_t seed, Stream purpose, std::initializer_list<uint64_t> place)
    : state_(seed) {
  state_ = Next() ^ static_cast<uint64_t>(purpose);
  for (const uint64_t coordinate : place) state_ = Next() ^ coordinate;
  state_ = Next();
}

uint64_t Random::Next() {
  uint64_t z = state_ += kIncrement;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

uint64_t Random::Below(uint64_t bound) {
  return absl::Uint128High64(absl::uint128(Next()) * bound);
}

double Random::Uniform() { return (static_cast<double>(Next() >> 12) + 0.5) * 0x1p-52; }

double Random::Normal() {
  const double radius = std::sqrt(-2 * std::log(Uniform()));
  return radius * std::cos(2 * std::numbers::pi * Uniform());
}

void Random::SkipNormals(uint64_t count) { state_ += 2 * count * kIncrement; }

// Marsaglia and Tsang's method. Below 1, Gamma(a) is Gamma(a + 1) * U^(1/a).
double Random::LogGamma(double shape) {
  const double boost = shape < 1 ? std::log(Uniform()) / shape : 0;
  const double d = (shape < 1 ? shape + 1 : shape) - 1.0 / 3;
  while (true) {
    const double x = Normal();
    const double v = std::pow(1 + x / std::sqrt(9 * d), 3);
    if (v > 0 && std::log(Uniform()) < x * x / 2 + d - d * v + d * std::log(v)) {
      return std::log(d * v) + boost;
    }
  }
}

uint64_t UniqueNumber() {
  std::random_device entropy;
  return uint64_t{entropy()} << 32 | entropy() | 1;
}

}  // namespace regatta
