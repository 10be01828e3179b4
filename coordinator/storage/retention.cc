#include "coordinator/storage/retention.h"

#include <cmath>

namespace regatta {

const Progress* BestRound(const std::vector<Progress>& rounds) {
  const Progress* best = nullptr;
  for (const Progress& round : rounds) {
    const bool candidate = IsCheckpoint(round) && round.has_eval() &&
                           round.eval().round() == round.round() &&
                           std::isfinite(round.eval().loss());
    if (candidate && (best == nullptr || round.eval().loss() < best->eval().loss())) best = &round;
  }
  return best;
}

std::vector<uint64_t> ExpiredRounds(const std::vector<Progress>& rounds, uint32_t keep) {
  const Progress* best = BestRound(rounds);
  std::vector<uint64_t> expired;
  uint32_t checkpoints = 0;
  for (const Progress& round : rounds) {
    const bool recent = IsCheckpoint(round) && ++checkpoints <= keep;
    if (!recent && &round != best && &round != rounds.data()) expired.push_back(round.round());
  }
  return expired;
}

}  // namespace regatta
