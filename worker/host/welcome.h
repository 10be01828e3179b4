#pragma once

#include "absl/status/statusor.h"
#include "common/job/plan.h"
#include "regatta/internal/host.pb.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// The Welcome that every script gets, under a daemon or a launcher. FailedPrecondition if the
// script's Python package is of another release.
absl::StatusOr<internal::Welcome> WelcomeFor(const internal::Hello& hello, const Plan& plan,
                                             const internal::TrainerConfig& config);

}  // namespace regatta
