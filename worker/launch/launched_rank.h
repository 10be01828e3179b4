#pragma once

#include <csignal>

#include "worker/launch/rank_trainer.h"

namespace regatta {

// The signals on which a launch checkpoints and exits.
sigset_t LaunchSignals();

// In a launch, `single` runs as `ddp` on one rank, and its plan stays `alone`. Any other job keeps
// its usual plan.
Plan PlanOfLaunch(v1::JobSpec job, uint64_t epoch_size);

// Runs one rank of a launch, from meeting the other ranks to writing the results. Only rank 0 reads
// the starting weights and the checkpoints, and only rank 0 writes, so the ranks need share no
// files. LaunchSignals must be blocked.
[[noreturn]] void RunRank(const internal::LaunchOrder& order, RankTrainer& trainer);

}  // namespace regatta
