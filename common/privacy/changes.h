// How a private job's sites send their changes to the model: as one list of 32-bit integers, whose
// sum modulo 2^32 is that of the changes, each times its site's share.
#pragma once

#include <string>

#include "common/job/plan.h"
#include "common/tensor/layout.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// Under differential privacy, a buffer is sent only if it holds a normalisation's statistics. Any
// other may be a constant, which noise would spoil.
bool IsCovered(const v1::JobSpec& job, const TensorInfo& tensor);
// Noise must not make it negative.
inline bool IsVariance(const TensorInfo& tensor) { return tensor.name.ends_with("running_var"); }

// The one tensor of an upload. `model` is the travelling part of the model's layout.
Layout LayoutOfChanges(const v1::JobSpec& job, const Layout& model);
inline Layout LayoutOfChanges(uint64_t values) { return {{"changes", DType::kI32, {values}}}; }

// The most by which one site may change a value of that type.
double RangeOf(const v1::JobSpec& job, DType dtype);
// What a change is multiplied by before it is rounded. Shares add up to 1 at most, so this leaves
// half of the integers' range for rounding.
inline double StepsPerUnit(const v1::JobSpec& job, DType dtype) {
  return 0x1p30 / RangeOf(job, dtype);
}

// Whether sites weigh by their rows, so that the sum of those is opened first.
inline bool SumsWeightsFirst(const v1::JobSpec& job) {
  return job.strategy().fedavg().weighting() == "samples";
}
// Otherwise each has this share.
inline double EqualShare(const v1::JobSpec& job) {
  return 1 / static_cast<double>(Plan(job).shards_per_round);
}

}  // namespace regatta
