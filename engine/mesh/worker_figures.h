// What a verdict adds to the figures that a ProgressTracker keeps of its workers.
#pragma once

#include <string>

#include "common/job/plan.h"
#include "regatta/internal/tracker.pb.h"
#include "regatta/v1/mesh.pb.h"

namespace regatta {

// Samples per second. Zero if unknown.
double SpeedOf(const internal::TrackerState& state, const std::string& worker);
// The speed by which the worker's shares are dealt.
double DealtSpeedOf(const Plan& plan, const internal::TrackerState& state,
                    const std::string& worker);

// Adds a round to each participant's samples, idle time and speed.
void CreditWorkers(const Plan& plan, const v1::Attempt& attempt, const v1::Verdict& verdict,
                   internal::TrackerState& state);

// Adds named figures to the last line of metrics: the contributions' `late_metrics` if `late`, and
// otherwise their `metrics`.
void AddNamedFigures(const Plan& plan, const v1::Attempt& attempt, const v1::Verdict& verdict,
                     bool late, internal::TrackerState& state);

}  // namespace regatta
