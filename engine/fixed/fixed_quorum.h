#pragma once

#include <functional>

#include "engine/mesh/host_group.h"
#include "engine/mesh/quorum.h"

namespace regatta {

// The quorum of a launch, whose ranks never change and so need no lighthouse. The ranks gather one
// another's votes, and each works out the verdict. With each vote they also agree on whether to
// stop, so that all pause at the same commit.
class FixedQuorum final : public Quorum {
 public:
  struct Wishes {
    // Whether this rank wants the launch to stop.
    std::function<bool()> stop;
    // Whether a round of local steps may be dropped in order to stop.
    std::function<bool()> may_drop;
  };

  static std::string NameOf(int rank);

  // The first attempt starts from a checkpoint of that version.
  FixedQuorum(HostGroup& group, const v1::Version& checkpoint, Wishes wishes);

  // A vote, and the end of local steps, wait for the other ranks.
  absl::Status Send(const v1::ReplicateRequest& request) override;
  Replica::Response Await(const Replica::Response& /*seen*/, absl::Duration /*limit*/) override {
    return latest_;
  }
  bool draining() const override { return false; }
  bool pausing() const override { return pausing_; }
  bool CutsShort(bool evaluating) const override {
    return wishes_.stop() && (evaluating || wishes_.may_drop());
  }
  std::optional<Seat> SeatIn(const v1::Attempt& /*attempt*/, int /*rank*/) override { return {}; }
  // The first rank broadcasts its state, so all the other ranks heal from it at once.
  absl::StatusOr<std::unique_ptr<HealingSource>> Offer(const v1::Attempt& attempt, int rank,
                                                       CommittedState state) override;
  absl::StatusOr<CommittedState> Receive(const v1::Attempt& attempt, int source,
                                         const KeepWaiting& keep_waiting) override;
  // Any failure ends a launch, so there is no use in finding out which rank has failed.
  absl::StatusOr<std::vector<size_t>> Probe(const v1::Attempt& /*attempt*/,
                                            const KeepWaiting& /*keep_waiting*/) override {
    return std::vector<size_t>();
  }

 private:
  absl::Status Decide(const v1::ReplicateRequest& request);
  absl::StatusOr<CommittedState> ShareFirstState(const CommittedState& own);

  HostGroup& group_;
  Wishes wishes_;
  Replica::Response latest_;
  bool pausing_ = false;
};

}  // namespace regatta
