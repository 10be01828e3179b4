#pragma once

#include <optional>

#include "engine/hub/private_folder.h"
#include "worker/native/models/lora.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/loops.h"
#include "worker/native/training/workload.h"

namespace regatta {

// A worker's part in a `personalized` job. Its shared tensors come from the coordinator. Its
// private state, which is the other tensors and its optimisers', comes from `folder`.
class Client {
 public:
  // `learner` has its starting weights. It and `workload` must outlive this.
  Client(const Workload& workload, Learner& learner, uint32_t index, Path folder);

  // Round 0: the tensors that the coordinator keeps for every client.
  absl::StatusOr<State> StartOfAll(const v1::DataSummary& data) const;

  // Makes the learner what a Train or Evaluate task starts from. FailedPrecondition if private
  // tensors have been lost.
  absl::Status Load(const v1::Task& task, const State& fetched);
  // After that failure: the task's other private states that it still has.
  const std::vector<uint32_t>& intact_states() const { return intact_; }

  // After Load. Gives the step to train with.
  decltype(TrainingWork::step) BeginRound();
  // Stores the private state, completes `result`, and gives the tensors to submit with it.
  absl::StatusOr<State> FinishRound(uint64_t round, const LoopControl& control,
                                    v1::TaskResult& result);

  // Where the snapshot for Score can be kept meanwhile.
  absl::StatusOr<Path> Spool() const { return folder_.NewScratch(); }
  // The loss of each client's shared tensors with this one's private ones, all on the same samples.
  absl::StatusOr<v1::TaskResult> Score(const v1::Task& task, const Bundle& snapshot,
                                       const LoopControl& control);

  // After Load. If only this worker has the whole model, it writes that into its folder.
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
  // Under `hetlora`: the adapters that shrink, and their tails as the round began.
  std::vector<Adapter> shrinking_;
  std::vector<at::Tensor> tails_;
};

}  // namespace regatta
