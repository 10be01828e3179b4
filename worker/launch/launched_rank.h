#pragma once

#include <csignal>

#include "worker/launch/rank_trainer.h"

namespace regatta {

// Those on which a launch checkpoints and exits.
sigset_t LaunchSignals();

// `single` runs in a launch as `ddp` on one rank, and its plan stays `alone`. Any other job is as
// it is.
Plan PlanOfLaunch(v1::JobSpec job, uint64_t epoch_size);

// The life of one rank of a launch, from meeting the others to the results. Only rank 0 reads the
// starting weights and the checkpoints, and only it writes, so the ranks need share no files. The
// signals above must be blocked.
[[noreturn]] void RunRank(const internal::LaunchOrder& order, RankTrainer& trainer);

}  // namespace regatta
