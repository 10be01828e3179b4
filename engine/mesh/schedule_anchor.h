// A launch may go on with another length, or with other ranks. Its schedule then goes on from where
// it stood. One that has an end, as a cosine does, spreads what is left of it over the steps that
// are left. Any other moves a step with each step.
#pragma once

#include "common/job/schedule.h"
#include "regatta/internal/tracker.pb.h"

namespace regatta {

// `steps` are those of the job as it is now. An empty anchor changes nothing.
StepSpan OnSchedule(const internal::ScheduleAnchor& anchor, const StepSpan& steps, bool has_end);

// The anchor for a job that stands at `so_far`, and changes from `before` to `after`.
internal::ScheduleAnchor MoveAnchor(const internal::ScheduleAnchor& anchor, const Plan& before,
                                    const Plan& after, const JobCounters& so_far, bool has_end);

}  // namespace regatta
