#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <algorithm>
#include "absl/status/status.h"
#include "common/base/time.h"
#include "lighthouse/quorum_rules.h"
#include "torchft/lighthouse.pb.h"

namespace regatta {

// The quorums of one torchft job, by DecideQuorum. It reads no clock and takes no lock.
//
// Invariants: a quorum has at least `min` participants, all alive and asking. Its id changes
// whenever the participants change, and after a failed commit. Nothing is kept about the dead.
class TorchftQuorums {
 public:
  struct Issued {
    torchft::Quorum quorum;
    // The calls that it answers.
    std::vector<uint64_t> calls;
  };

  // Ids rise from `first_id`.
  TorchftQuorums(QuorumRules rules, absl::Duration heartbeat_timeout, int64_t first_id)
      : rules_(rules), timeout_(heartbeat_timeout), id_(first_id) {}

  // InvalidArgument or ResourceExhausted past the limits.
  absl::Status Heartbeat(const std::string& replica_id, absl::Time now);
  // A replica asks for a quorum. `call` is a number that is never repeated. A replica's later call
  // stands in for its earlier ones.
  absl::Status Ask(const torchft::Member& member, uint64_t call, absl::Time now);
  // The call has ended without an answer.
  void Withdraw(const std::string& replica_id, uint64_t call);
  // Whether the requests alone may have completed a quorum. Unlike Decide, it looks at no replica.
  bool MayBeComplete() const {
    return requests_.size() >=
               (previous_.empty() ? heard_.size() : std::min(previous_.size(), heard_.size())) &&
           requests_.size() >= rules_.min;
  }
  // Also call it many times per timeout: a longer gap is taken for a pause of the lighthouse.
  std::optional<Issued> Decide(absl::Time now);

  // Why the last Decide issued nothing, for those that wait.
  std::string Explain() const;
  size_t alive() const { return heard_.size(); }
  size_t quorum_size() const { return previous_.size(); }

 private:
  struct Request {
    torchft::Member member;
    absl::Time since;
    std::vector<uint64_t> calls;
  };

  QuorumRules rules_;
  absl::Duration timeout_;
  PauseDetector pause_;
  std::map<std::string, absl::Time> heard_;
  std::map<std::string, Request> requests_;
  int64_t id_;
  // The ids of the last quorum's participants, sorted.
  std::vector<std::string> previous_;
  Attendance attendance_;
  QuorumDecision decision_ = QuorumDecision::kTooFew;
};

}  // namespace regatta
