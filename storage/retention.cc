#include "storage/retention.h"

#include <ranges>

#include "common/job/evaluation.h"

namespace regatta {

const Progress* BestRound(const std::vector<Progress>& rounds) {
  const Progress* best = nullptr;
  // Of two with the same figure, the earlier was the best when it was evaluated.
  for (const Progress& round : std::views::reverse(rounds)) {
    if (round.eval().round() == round.round() &&
        IsBetter(round.eval(), best == nullptr ? v1::EvalResult::default_instance() : best->eval()))
      best = &round;
  }
  return best;
}

Progress WithBestOf(const std::vector<Progress>& rounds) {
  Progress latest = rounds.front();
  latest.clear_best_eval();
  if (const Progress* best = BestRound(rounds)) {
    *latest.mutable_best_eval() = best->eval();
    latest.mutable_best_eval()->clear_clients();
  }
  return latest;
}

std::vector<uint64_t> ExpiredRounds(const std::vector<Progress>& rounds, uint32_t keep) {
  const Progress* best = BestRound(rounds);
  std::vector<uint64_t> expired;
  uint32_t checkpoints = 0;
  for (const Progress& round : rounds) {
    const bool recent = IsCheckpoint(round) && !round.unscheduled() && ++checkpoints <= keep;
    if (!recent && &round != best && &round != rounds.data()) expired.push_back(round.round());
  }
  return expired;
}

}  // namespace regatta
