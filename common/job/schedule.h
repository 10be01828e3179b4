// The learning rate. It follows how far the job has got, and not any one optimiser's count of
// steps, so it is the same for a worker that has just joined.
#pragma once

#include <cstdint>

#include "common/job/plan.h"

namespace regatta {

// The steps [begin, end) out of `total`, as a worker with an equal share counts them. A worker with
// a larger or smaller share spreads its own steps over this span.
struct StepSpan {
  double begin = 0;
  double end = 0;
  double total = 0;
};

// The steps from `so_far` to the end of round `to_round`, for a shard of `shard_size` samples.
StepSpan StepsOf(const Plan& plan, const JobCounters& so_far, uint64_t to_round,
                 uint64_t shard_size);

// The optimiser's `lr`.
double PeakRate(const v1::Optimizer& optimizer);

// The learning rate once the share `progress` of the span is done. The formulas are those of
// transformers' schedules.
double RateAt(const v1::Optimizer& optimizer, const StepSpan& span, double progress);

}  // namespace regatta
