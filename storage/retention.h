// Which rounds keep their tensors. `rounds` is always newest first.
#pragma once

#include <cstdint>
#include <vector>

#include "storage/progress.h"

namespace regatta {

// The trained round with the best evaluation; null if none was evaluated.
const Progress* BestRound(const std::vector<Progress>& rounds);

// The latest round, whose `best_eval` is now that of BestRound. The round that was the best in its
// time may since have given way to one that was lost. `rounds` is not empty.
Progress WithBestOf(const std::vector<Progress>& rounds);

// All but the latest round, the last `keep` checkpoints and the best one.
std::vector<uint64_t> ExpiredRounds(const std::vector<Progress>& rounds, uint32_t keep);

}  // namespace regatta
