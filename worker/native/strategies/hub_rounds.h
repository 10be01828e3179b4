#pragma once

#include <cstdint>
#include <vector>

#include "common/numeric/codec.h"
#include "engine/hub/carry.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/learner.h"

namespace regatta {

// What a worker of a hub job sends, and what it carries from round to round. Under `local_sgd` and
// `diloco` that is its optimiser's state and what compression kept back, as of its last committed
// update. Under `fedavg` it is nothing, so a shard's update is the same whoever trains it.
class HubRounds {
 public:
  HubRounds(const Plan& plan, Learner& learner);

  // The tensors that pass to and from the coordinator.
  State Travelling() const;
  // The travelling tensors and the frozen ones, for round 0.
  State Start() const;
  // Sets the learner's inner state for a Train task, before its model is loaded.
  void Begin(uint64_t committed_samples);
  // What to submit, after training from `global`.
  Bundle Finish(const State& global);

 private:
  Learner& learner_;
  Codec codec_;
  bool single_;
  bool carries_;
  Carry carry_;
  // The error that compression has left over, as for Compress. Empty if the job has no compression.
  std::vector<float> unsent_;
  // The learner's inner state and `unsent_`, as of the last committed update.
  State kept_;
  std::vector<float> kept_unsent_;
};

}  // namespace regatta
