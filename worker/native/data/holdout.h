// Which samples a job is tested on.
#pragma once

#include <vector>

#include "engine/order/test_split.h"
#include "worker/native/data/dataset.h"

namespace regatta {

// Makes the `held` training samples the test samples.
void SplitOff(const v1::JobSpec& spec, const std::vector<bool>& held, Dataset& data);
// Holds out the job's share of the training samples, of which there must be some. Samples are
// chosen by a key: a hash of the sample's inputs and label, or for text its position.
absl::Status HoldOut(const v1::JobSpec& spec, const DataContext& context, Dataset& data);

// Keeps a seeded sample of as many test samples as the job evaluates.
void SampleTests(const v1::JobSpec& spec, Samples& test);

}  // namespace regatta
