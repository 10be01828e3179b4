// Labels that come as arrays of numbers.
#pragma once

#include <span>

#include "worker/data/dataset.h"

namespace regatta {

// Adds one sample's label to `part`, which is data.train or data.test. One `whole` number is a
// class, unless the loss is "mse". InvalidArgument if it is of another kind than those before.
absl::Status AddLabel(const v1::JobSpec& spec, std::span<const double> label, bool whole,
                      Dataset& data, Samples& part);

// "[3, 32, 32]".
std::string DescribeShape(std::span<const uint32_t> shape);

}  // namespace regatta
