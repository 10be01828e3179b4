#include "engine/mesh/schedule_anchor.h"

#include <algorithm>

namespace regatta {
namespace {

// The `begin` of the result is where the job stands, even when the job is at its end.
StepSpan StandingOf(const Plan& plan, const JobCounters& so_far) {
  StepSpan steps = StepsOf(plan, so_far, so_far.round, so_far.epoch_size);
  if (plan.epochs == 0) steps.begin = steps.end;
  return steps;
}

}  // namespace

StepSpan OnSchedule(const internal::ScheduleAnchor& anchor, const StepSpan& steps, bool has_end) {
  if (anchor.total() == 0) return steps;
  const double pace =
      has_end ? (anchor.total() - anchor.position()) / std::max(steps.total - anchor.step(), 1.0)
              : 1;
  const auto at = [&](double step) { return anchor.position() + (step - anchor.step()) * pace; };
  return {at(steps.begin), at(steps.end), anchor.total()};
}

internal::ScheduleAnchor MoveAnchor(const internal::ScheduleAnchor& anchor, const Plan& before,
                                    const Plan& after, const JobCounters& so_far, bool has_end) {
  const StepSpan then = StandingOf(before, so_far);
  const StepSpan now = StandingOf(after, so_far);
  if (then.begin == now.begin && then.total == now.total) return anchor;
  const StepSpan reached = OnSchedule(anchor, then, has_end);
  internal::ScheduleAnchor moved;
  moved.set_step(now.begin);
  moved.set_position(reached.begin);
  moved.set_total(reached.total);
  return moved;
}

}  // namespace regatta
