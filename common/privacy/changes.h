// How a private job's sites send their changes to the model: as one list of 32-bit integers, whose
// sum modulo 2^32 is that of the changes, each times its site's share.
#pragma once

#include <string>

#include "common/job/plan.h"
#include "common/tensor/layout.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// Whether a site sends its changes to this tensor. Under differential privacy, a buffer is sent
// only if it holds a normalisation's statistics. Any other buffer may be a constant, which noise
// would spoil.
bool IsCovered(const v1::JobSpec& job, const TensorInfo& tensor);
// Whether the tensor is a running variance, which noise must not make negative.
inline bool IsVariance(const TensorInfo& tensor) { return tensor.name.ends_with("running_var"); }

// The layout of an upload of changes, which is one tensor. `model` is the part of the model's
// layout that Travels.
Layout LayoutOfChanges(const v1::JobSpec& job, const Layout& model);
inline Layout LayoutOfChanges(uint64_t values) { return {{"changes", DType::kI32, {values}}}; }

// The most by which one site may change a value of that type.
double RangeOf(const v1::JobSpec& job, DType dtype);
// What a change is multiplied by before it is rounded. Shares add up to 1 at most, so this leaves
// half of the integers' range for rounding.
inline double StepsPerUnit(const v1::JobSpec& job, DType dtype) {
  return 0x1p30 / RangeOf(job, dtype);
}

// Whether sites are weighted by their rows. The sum of those weights is then opened before the sum
// of the changes.
inline bool SumsWeightsFirst(const v1::JobSpec& job) {
  return job.strategy().fedavg().weighting() == "samples";
}
// Each site's share of the sum, unless SumsWeightsFirst.
inline double EqualShare(const v1::JobSpec& job) {
  return 1 / static_cast<double>(Plan(job).shards_per_round);
}

}  // namespace regatta
