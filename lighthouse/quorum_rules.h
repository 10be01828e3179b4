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

struct Attendance {
  size_t alive = 0;
  // How many of the live replicas ask for a quorum, and may be admitted.
  size_t asking = 0;
  absl::Time first_asked;
  // Whether those that ask can simply carry on from the last quorum.
  bool continuing = false;
};

enum class QuorumDecision { kIssue, kTooFew, kNoMajority, kAwaitStragglers };

inline QuorumDecision DecideQuorum(const Attendance& attendance, const QuorumRules& rules,
                                   absl::Time now) {
  if (attendance.asking == 0 || attendance.asking < rules.min) return QuorumDecision::kTooFew;
  if (attendance.continuing) return QuorumDecision::kIssue;
  if (rules.needs_majority && 2 * attendance.asking <= attendance.alive)
    return QuorumDecision::kNoMajority;
  const bool patient =
      attendance.asking < attendance.alive && now - attendance.first_asked < rules.join_timeout;
  return patient ? QuorumDecision::kAwaitStragglers : QuorumDecision::kIssue;
}

}  // namespace regatta
