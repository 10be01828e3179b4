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

// Keys for samples that are known only by their position.
std::vector<uint64_t> KeysByPosition(size_t count);

// Whether each sample is held out, which its own key alone decides. So a sample stays held out
// under any seed, whatever other samples are added. The exception is a handful of samples that
// would leave one side empty: the sample nearest to that side then crosses over.
std::vector<bool> ChooseByKeys(double share, std::span<const uint64_t> keys);
// Holds out an exact share, chosen by the job's seed. This is for data that the seed generates, and
// for DataSummary's format 0.
std::vector<bool> ChooseBySeed(const v1::JobSpec& spec, size_t count);

// Those of `count` test samples that the job evaluates, ascending: all, or a seeded sample.
std::vector<uint32_t> TestedIndices(const v1::JobSpec& spec, size_t count);

}  // namespace regatta
