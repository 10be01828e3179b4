#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/mesh/healing.h"
#include "engine/mesh/replica.h"

namespace regatta {

// A replica's place in a process group.
struct Seat {
  int rank = 0;
  int size = 1;
  // The numeric address to listen on.
  std::string host;
  std::shared_ptr<Rendezvous> rendezvous;
};

// How a session reaches the other replicas, and whoever decides their attempts: a lighthouse, or
// the fixed ranks of a launch themselves.
class Quorum {
 public:
  // Is called every few milliseconds during a wait. An error from it ends the wait.
  using KeepWaiting = std::function<absl::Status()>;

  virtual ~Quorum() = default;

  virtual absl::Status Send(const v1::ReplicateRequest& request) = 0;
  // The latest response, after waiting at most `limit` for another than `seen`. Never null.
  virtual Replica::Response Await(const Replica::Response& seen, absl::Duration limit) = 0;

  // As in Replica::Conditions.
  virtual bool draining() const = 0;
  virtual bool pausing() const = 0;
  // Whether this replica is to leave its evaluation, or its local steps, unfinished.
  virtual bool CutsShort(bool evaluating) const = 0;

  // The replica's place in the attempt's process group. Nothing if the caller has the group
  // already.
  virtual std::optional<Seat> SeatIn(const v1::Attempt& attempt, int rank) = 0;
  // The two ends of healing. The state is served for as long as the result lives, if it is not
  // null.
  virtual absl::StatusOr<std::unique_ptr<HealingSource>> Offer(const v1::Attempt& attempt, int rank,
                                                               CommittedState state) = 0;
  virtual absl::StatusOr<CommittedState> Receive(const v1::Attempt& attempt, int source,
                                                 const KeepWaiting& keep_waiting) = 0;
  // The ranks that cannot be reached.
  virtual absl::StatusOr<std::vector<size_t>> Probe(const v1::Attempt& attempt,
                                                    const KeepWaiting& keep_waiting) = 0;
};

}  // namespace regatta
