#pragma once

#include <functional>

#include "absl/time/time.h"
#include "worker/native/strategies/replica_state.h"

namespace regatta {

// A mesh whose ranks never change, so that they need no lighthouse: they tell one another their
// contributions, and that is the verdict. Any failure ends it.
class FixedMesh {
 public:
  struct Outcome {
    // The state should be stored now.
    bool checkpoint = false;
    // Some rank wants to stop.
    bool stop = false;
    // Of a round that was trained: all of its time, and the waits for the other ranks in it.
    std::optional<absl::Duration> elapsed = {};
    absl::Duration waited = {};
  };

  FixedMesh(const v1::JobSpec& spec, const Dataset& data, ReplicaState& state, Group& group,
            double duty_cycle);

  // Trains one round, or holds a review. Once `stopping` is true, an evaluation is left for later,
  // and a round of several steps is dropped if it is `droppable`.
  absl::StatusOr<Outcome> Advance(const std::function<bool()>& stopping, bool droppable);

 private:
  // Nothing if the round was dropped.
  absl::StatusOr<std::optional<v1::Contribution>> TrainShare(const std::function<bool()>& drop);
  // Gives whether any rank's state differed from the first one's, and has been replaced by it.
  absl::StatusOr<bool> HealDiverged(const v1::Verdict& verdict);

  bool sharded_;
  const Dataset& data_;
  ReplicaState& state_;
  Group& group_;
  LoopControl control_;
  SampleSource source_;
  v1::Attempt attempt_;
};

}  // namespace regatta
