#pragma once

#include <optional>

#include "engine/hub/private_folder.h"
#include "worker/native/models/lora.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/loops.h"
#include "worker/native/training/workload.h"

namespace regatta {

// A worker's part in a `personalized` job. The shared tensors come from the coordinator. The
// private state, which is the other tensors and the optimisers' state, comes from `folder`.
class Client {
 public:
  // `learner` must have its starting weights. It and `workload` must outlive the client.
  Client(const Workload& workload, Learner& learner, uint32_t index, Path folder);

  // Round 0: the tensors that the coordinator keeps for every client.
  absl::StatusOr<State> StartOfAll(const v1::DataSummary& data) const;

  // Loads the state that a Train or Evaluate task starts from into the learner. FailedPrecondition
  // if private tensors have been lost.
  absl::Status Load(const v1::Task& task, const State& fetched);
  // After Load has failed in that way: the names of the task's other private states that this
  // worker still has.
  const std::vector<uint32_t>& intact_states() const { return intact_; }

  // Call this after Load. Returns the step function to train with.
  decltype(TrainingWork::step) BeginRound();
  // Stores the private state, completes `result`, and gives the tensors to submit with it.
  absl::StatusOr<State> FinishRound(uint64_t round, const LoopControl& control,
                                    v1::TaskResult& result);

  // A file in which the `snapshot` argument of Score can be kept while it is in use.
  absl::StatusOr<Path> Spool() const { return folder_.NewScratch(); }
  // The loss of each client's shared tensors combined with this client's private ones, all on the
  // same samples. `snapshot` holds the tensors that the clients have uploaded.
  absl::StatusOr<v1::TaskResult> Score(const v1::Task& task, const Bundle& snapshot,
                                       const LoopControl& control);

  // Call this after Load. If only this worker has the whole model, this writes the model into its
  // private folder.
  absl::Status WriteOwnModel(const v1::Task& task) const;

 private:
  State PrivateState() const;
  absl::Status LoadPrivate(const v1::Task& task);
  void StepRoutersIfDue();
  absl::Status AddPredictions(const LoopControl& control, v1::TaskResult& result) const;

  const Workload& workload_;
  const v1::JobSpec& spec_;
  Learner& learner_;
  uint32_t index_;
  PrivateFolder folder_;
  State private_;
  State private_at_start_;
  // The name of the private state that the learner holds, if it holds one.
  std::optional<uint32_t> held_;
  std::vector<uint32_t> intact_;
  SampleSource router_samples_;
  // Under `hetlora`: the adapters whose rank shrinks, and the Tail of each as the round began.
  std::vector<Adapter> shrinking_;
  std::vector<at::Tensor> tails_;
};

}  // namespace regatta
