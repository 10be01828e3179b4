// Which samples a job is tested on, by their numbers alone.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "regatta/v1/job.pb.h"

namespace regatta {

// Multiples of the golden ratio spread evenly, so any run of them has nearly the exact share below
// a bound.
inline constexpr uint64_t kGoldenStep = 0x9E3779B97F4A7C15;

// For samples that have no key but their place.
std::vector<uint64_t> KeysByPosition(size_t count);

// Whether each sample is held out, by its own key alone. So it stays held out under any seed,
// whatever other samples are added. Only where that would leave one side of a handful of samples
// empty does the nearest sample cross over.
std::vector<bool> ChooseByKeys(double share, std::span<const uint64_t> keys);
// An exact share, by the job's seed: for data that the seed makes, and under format 0.
std::vector<bool> ChooseBySeed(const v1::JobSpec& spec, size_t count);

// Those of `count` test samples that the job evaluates, ascending: all, or a seeded sample.
std::vector<uint32_t> TestedIndices(const v1::JobSpec& spec, size_t count);

}  // namespace regatta
