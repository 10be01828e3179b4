#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lighthouse/membership.h"
#include "regatta/v1/mesh.pb.h"

namespace regatta {

// One term of one job's mesh: who takes part in each attempt, who heals from whom, and whether it
// commits. It reads no clock and takes no lock. Tell it of an event, then call Decide.
//
// Invariants:
// - Of two replicas with one slot, only the one with the later task takes part.
// - An attempt is decided once, and commits only if every participant voted for it.
// - Each commit follows the one before, so a version has one meaning. If no replica is left with
//   the latest, the mesh is lost, and never goes on from an earlier one. A sharded mesh is
//   lost with its first abort.
class Mesh {
 public:
  // What one replica is to be told, as in ReplicateResponse. It is valid until the mesh changes.
  struct Standing {
    const v1::Attempt* attempt = nullptr;
    const v1::Verdict* verdict = nullptr;
    std::string_view expelled = {};
    bool over = false;
  };

  explicit Mesh(uint64_t term) : term_(term) {}

  // Takes in a replica's request. `stream` rises with each new connection, and a replica that
  // reconnects joins anew. Gives whether to call Decide now. Decide looks at every replica, so most
  // requests leave it to the next tick.
  bool Hear(const v1::ReplicateRequest& request, uint64_t stream);
  void Disconnect(const std::string& worker, uint64_t stream);
  void Decide(const Membership::JobQuorum& quorum, absl::Duration join_timeout, absl::Time now);

  Standing StandingOf(const std::string& worker, uint64_t stream) const;
  // Aborted unless the group is the open attempt's.
  absl::StatusOr<v1::ShareResponse> Share(const v1::ShareRequest& request);

  uint64_t term() const { return term_; }
  // Whether to call Decide as each replica comes or goes. A large mesh waits for the next tick, or
  // it would tell everyone of a new attempt for each machine of a rack that fails.
  bool eager() const;
  bool lost() const { return lost_; }
  // Rises when a response may have changed.
  uint64_t revision() const { return revision_; }
  uint64_t commits() const { return commits_; }
  uint64_t heals() const { return heals_; }
  uint64_t aborts() const { return attempts_ - commits_ - (attempt_ ? 1 : 0); }

 private:
  struct Entry {
    v1::ReplicateRequest request;
    uint64_t stream = 0;
    // The latest attempt that it had a place in.
    uint64_t attempt = 0;
    // Its state differs from the others' of the same version.
    bool diverged = false;
    std::string expelled = {};
  };
  using Entries = std::vector<Entry*>;

  // The replicas that may take part in an attempt, in slot order.
  Entries Eligible(const Membership::JobQuorum& quorum);
  std::optional<v1::Version> VersionOf(const Entry& entry) const;
  bool Holds(const Entry& entry, const v1::Version& version) const;
  // Adds `sign` to `unvoted_` if the entry has yet to vote in the attempt, and to `untrained_` if
  // it has yet to train.
  void CountDebts(const Entry& entry, int sign);
  // Whether the attempt stays open. `present` are its participants that are still eligible.
  bool CountVotes(const Entries& present, uint64_t generation);
  void Commit(const Entries& participants, uint64_t generation);
  void Expel(const Entry& accuser, const Entries& present);
  v1::Attempt& Open(const Entries& participants, const v1::Version& version,
                    const v1::Attempt* same_deal);

  uint64_t term_;
  // By worker.
  std::map<std::string, Entry> entries_;
  std::optional<v1::Attempt> attempt_;
  std::optional<v1::Verdict> verdict_;
  // The attempt's participants that have yet to vote, and to train.
  int64_t unvoted_ = 0;
  int64_t untrained_ = 0;
  uint64_t attempts_ = 0;
  uint64_t commits_ = 0;
  uint64_t heals_ = 0;
  // The number of the process group, and how many of the last attempt's participants it has. The
  // size is zero after an abort, which leaves collectives half done and so needs a new group.
  uint64_t group_ = 0;
  size_t group_size_ = 0;
  std::map<std::string, std::string> shared_;
  // Since when replicas have been waiting for an attempt.
  absl::Time first_asked_ = absl::InfiniteFuture();
  bool sharded_ = false;
  bool lost_ = false;
  uint64_t revision_ = 1;
};

}  // namespace regatta
