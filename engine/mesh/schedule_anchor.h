// A launch may go on with another length, or with other ranks. Its learning rate's schedule then
// goes on from where it stood. A schedule that has an end, as a cosine does, spreads its remainder
// over the steps that are left. Any other schedule advances by one step with each step of the job.
#pragma once

#include "common/job/schedule.h"
#include "regatta/internal/tracker.pb.h"

namespace regatta {

// Maps `steps`, which are those of the job as it is now, onto the schedule. An empty anchor changes
// nothing.
StepSpan OnSchedule(const internal::ScheduleAnchor& anchor, const StepSpan& steps, bool has_end);

// The anchor for a job that stands at `so_far`, and changes from `before` to `after`.
internal::ScheduleAnchor MoveAnchor(const internal::ScheduleAnchor& anchor, const Plan& before,
                                    const Plan& after, const JobCounters& so_far, bool has_end);

}  // namespace regatta
