// Which rounds keep their tensors. `rounds` is always newest first.
#pragma once

#include <cstdint>
#include <vector>

#include "storage/progress.h"

namespace regatta {

// The trained round with the best evaluation; null if none was evaluated.
const Progress* BestRound(const std::vector<Progress>& rounds);

// The latest round, with its `best_eval` set to that of BestRound. The two can differ, because the
// round that `best_eval` named may have been lost. `rounds` must not be empty.
Progress WithBestOf(const std::vector<Progress>& rounds);

// The rounds whose tensors may go: all but the latest round, the last `keep` checkpoints and the
// best round.
std::vector<uint64_t> ExpiredRounds(const std::vector<Progress>& rounds, uint32_t keep);

}  // namespace regatta
