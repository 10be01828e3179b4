#include "worker/native/strategies/shards.h"

#include "common/base/status_macros.h"

namespace regatta {

Shards::Shards(const Model& model, ShardLevel level, bool autocast, Group& group)
    : model_(model), level_(level), autocast_(autocast), group_(group) {
  for (const Model::Block& block : model.blocks()) {
    blocks_.emplace_back(
        std::span(model.parameters()).subspan(block.begin, block.end - block.begin), level,
        group.rank(), group.size());
  }
}

State Shards::AsParameters() const {
  State shards;
  for (const ShardedBlock& block : blocks_) {
    shards.push_back({std::to_string(shards.size()), block.shard()});
  }
  return shards;
}

std::vector<Optimizer::Piece> Shards::Pieces() const {
  std::vector<Optimizer::Piece> pieces;
  for (size_t b = 0; b < blocks_.size(); ++b) {
    for (size_t i = 0; i < model_.blocks()[b].end - model_.blocks()[b].begin; ++i) {
      const auto [begin, end] = blocks_[b].OwnRange(i);
      pieces.push_back({.tensor = b, .begin = begin, .size = std::max<int64_t>(end - begin, 0)});
    }
  }
  return pieces;
}

absl::Status Shards::Gather(std::optional<size_t> stage, std::optional<size_t> next) {
  for (const std::optional<size_t>& wanted : {stage, next}) {
    if (!wanted) continue;
    for (const size_t block : BlocksOf(*wanted)) blocks_[block].Prefetch(group_);
  }
  if (!stage) return absl::OkStatus();
  for (const size_t block : BlocksOf(*stage))
    RETURN_IF_ERROR(blocks_[block].Gather(group_, evaluating_));
  return absl::OkStatus();
}

absl::Status Shards::BeforeForward(size_t stage) {
  return Gather(stage,
                stage + 1 < model_.stages().size() ? std::optional(stage + 1) : std::nullopt);
}

void Shards::AfterForward(size_t stage, bool saved) {
  for (const size_t block : BlocksOf(stage)) blocks_[block].Release(saved && autocast_);
}

absl::Status Shards::BeforeBackward(size_t stage) {
  const auto if_read = [this](size_t index) {
    return model_.stages()[index].backward_reads_weights ? std::optional(index) : std::nullopt;
  };
  RETURN_IF_ERROR(Gather(if_read(stage), stage > 0 ? if_read(stage - 1) : std::nullopt));
  for (const size_t block : BlocksOf(stage)) RETURN_IF_ERROR(blocks_[block].OpenGradient(group_));
  return absl::OkStatus();
}

absl::Status Shards::AfterBackward(size_t stage) {
  for (const size_t block : BlocksOf(stage)) blocks_[block].Release(/*saved=*/false);
  // With whole gradients to add to, micro-batches need no traffic.
  if (level_ == ShardLevel::kOptimizer && !last_pass_) return absl::OkStatus();
  // The earlier reductions are finished first, or a slow network would let all the whole gradients
  // pile up.
  if (level_ != ShardLevel::kOptimizer) RETURN_IF_ERROR(Settle());
  for (const size_t block : BlocksOf(stage)) {
    if (model_.blocks()[block].first_stage != stage) continue;
    blocks_[block].Reduce(group_);
    leaving_.push_back(block);
  }
  return absl::OkStatus();
}

absl::Status Shards::Settle() {
  for (const size_t block : std::exchange(leaving_, {}))
    RETURN_IF_ERROR(blocks_[block].Settle(group_));
  return absl::OkStatus();
}

}  // namespace regatta
