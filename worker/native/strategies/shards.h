#pragma once

#include <vector>

#include "worker/native/strategies/sharded_block.h"
#include "worker/native/training/learner.h"

namespace regatta {

// A model's sharded blocks, and when each is gathered, freed and reduced in a pass. While a stage
// computes, the next stage's parameters are gathered and the previous stage's gradient is reduced.
class Shards final : public StageHooks {
 public:
  // `group` must outlive its use in a pass.
  Shards(const Model& model, ShardLevel level, bool autocast, Group& group);

  std::vector<ShardedBlock>& blocks() { return blocks_; }
  // One parameter for each block, to make an optimiser from.
  State AsParameters() const;
  // The piece of AsParameters that holds each of the model's parameters. A piece may be empty.
  std::vector<Optimizer::Piece> Pieces() const;

  // An evaluation reads each pass's result, so in an evaluation the host itself waits for the
  // parameters.
  void BeginEvaluation() { evaluating_ = true; }
  void BeginTraining(bool last) override {
    evaluating_ = false;
    last_pass_ = last;
  }
  absl::Status BeforeForward(size_t stage) override;
  void AfterForward(size_t stage, bool saved) override;
  absl::Status BeforeBackward(size_t stage) override;
  absl::Status AfterBackward(size_t stage) override;
  // Makes later work on the device wait for every reduction that has been started.
  absl::Status Settle();

 private:
  const std::vector<size_t>& BlocksOf(size_t stage) const { return model_.stages()[stage].blocks; }
  // Waits for the blocks of `stage`, having asked for those of `next` too. Either may be absent.
  absl::Status Gather(std::optional<size_t> stage, std::optional<size_t> next);

  const Model& model_;
  ShardLevel level_;
  bool autocast_;
  Group& group_;
  std::vector<ShardedBlock> blocks_;
  // The blocks whose gradients are being reduced.
  std::vector<size_t> leaving_;
  bool evaluating_ = false;
  bool last_pass_ = false;
};

}  // namespace regatta
