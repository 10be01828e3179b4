// Which samples a job is tested on.
#pragma once

#include <span>
#include <vector>

#include "worker/data/dataset.h"

namespace regatta {

// Whether each sample is held out, by its own key alone. So it stays held out under any seed,
// whatever other samples are added. Only where that would leave one side of a handful of samples
// empty does the nearest sample cross over.
std::vector<bool> ChooseByKeys(double share, std::span<const uint64_t> keys);
// An exact share, by the job's seed: for data that the seed makes, and under format 0.
std::vector<bool> ChooseBySeed(const v1::JobSpec& spec, size_t count);

// Makes the `held` training samples the test samples.
void SplitOff(const v1::JobSpec& spec, const std::vector<bool>& held, Dataset& data);
// Holds out the job's share of the training samples, which are not none. A sample's key is a hash
// of its inputs and its label, and for text its position.
absl::Status HoldOut(const v1::JobSpec& spec, const DataContext& context, Dataset& data);

// Keeps a seeded sample of as many test samples as the job evaluates.
void SampleTests(const v1::JobSpec& spec, Samples& test);

}  // namespace regatta
