// When the replicas that ask for a quorum get one: for our own meshes and for torchft's clients.
#pragma once

#include <cstddef>

#include "absl/time/time.h"

namespace regatta {

struct QuorumRules {
  size_t min = 1;
  // How long to wait for replicas that are alive and have not asked.
  absl::Duration join_timeout;
  // Keeps two parts of a cluster from both going on, where nothing else does.
  bool needs_majority = false;
};

struct Roll {
  size_t alive = 0;
  // Those of them that ask, and may be admitted.
  size_t asking = 0;
  absl::Time first_asked;
  // Whether those that ask can simply carry on from the last quorum.
  bool continuing = false;
};

enum class QuorumDecision { kIssue, kTooFew, kNoMajority, kAwaitStragglers };

inline QuorumDecision DecideQuorum(const Roll& roll, const QuorumRules& rules, absl::Time now) {
  if (roll.asking == 0 || roll.asking < rules.min) return QuorumDecision::kTooFew;
  if (roll.continuing) return QuorumDecision::kIssue;
  if (rules.needs_majority && 2 * roll.asking <= roll.alive) return QuorumDecision::kNoMajority;
  const bool patient = roll.asking < roll.alive && now - roll.first_asked < rules.join_timeout;
  return patient ? QuorumDecision::kAwaitStragglers : QuorumDecision::kIssue;
}

}  // namespace regatta
