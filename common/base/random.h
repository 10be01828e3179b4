#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace regatta {

// What a random stream is for. The numbers are part of a job's results: never change them.
enum class Stream : uint64_t {
  kShuffle = 1,
  kDropout = 2,
  kDirichlet = 3,
  kSelection = 4,
  kSyntheticCentres = 5,
  kSyntheticSamples = 6,
  kHoldout = 7,
  kSyntheticText = 8,
  kAdapters = 9,
  kValidation = 10,
  kAugmentation = 11,
};

// SplitMix64 with our own distributions, since the standard library's differ between versions and
// every worker must derive the same shards.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  // The stream for one purpose and place, such as (shard, epoch).
  Random(uint64_t seed, Stream purpose, std::initializer_list<uint64_t> place);

  uint64_t Next();
  // Uniform in [0, bound).
  uint64_t Below(uint64_t bound);
  // Uniform in (0, 1).
  double Uniform();
  double Normal();
  // Advances the stream as if Normal had been called `count` times.
  void SkipNormals(uint64_t count);
  // The logarithm of a Gamma(shape, 1) variate, which itself underflows for a small shape.
  double LogGamma(double shape);

  template <typename T>
  void Shuffle(std::vector<T>& items) {
    for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[Below(i)]);
  }

 private:
  uint64_t state_;
};

// Non-zero and from the system's entropy: for incarnations and ids.
uint64_t UniqueNumber();

}  // namespace regatta
