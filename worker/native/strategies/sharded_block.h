#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/native/collectives/group.h"

namespace regatta {

// What is sharded, beside the optimiser's state. Each level includes the one before.
enum class ShardLevel { kOptimizer, kGradients, kFull };

// One block's parameters, laid end to end, padded with zeros and cut into an equal shard for each
// rank. The parameters are views of that whole, which under kFull has memory only while it is
// needed. Every rank must make the same calls in the same order.
class ShardedBlock {
 public:
  // The shard starts as zeros.
  ShardedBlock(std::span<const at::Tensor> parameters, ShardLevel level, int rank, int ranks);

  // What the optimiser steps. Its `grad` is the same part of the summed gradient.
  const at::Tensor& shard() const { return shard_; }

  // Starts to bring the parameters up to date, unless they are. Gather also waits for that, as
  // Group::Await does if `on_host`, and otherwise as Group::Follow.
  void Prefetch(Group& group);
  absl::Status Gather(Group& group, bool on_host);
  // Under kFull, frees the parameters. With `saved`, it is called within an Autocast scope, whose
  // copies of them a graph holds: they are freed too, and the next Gather makes them again.
  void Release(bool saved);
  // The shard has been stepped.
  void Invalidate() { gathered_.reset(); }

  void ZeroGradient();
  // Gives the parameters somewhere to add their gradients.
  absl::Status OpenGradient(Group& group);
  // Starts to sum those over the ranks. Settle follows that, and adds it to the shard's.
  void Reduce(Group& group);
  absl::Status Settle(Group& group);

  // Where a parameter's values begin and end in the shard. It has none unless begin < end.
  std::pair<int64_t, int64_t> OwnRange(size_t parameter) const;
  // Between whole tensors, and something that is sharded as the parameters are: the shard itself or
  // the optimiser's memory of it. `parameter` counts within the block.
  void KeepOwnPart(size_t parameter, const at::Tensor& value, const at::Tensor& sharded) const;
  absl::StatusOr<std::vector<at::Tensor>> Assemble(const at::Tensor& sharded, Group& group) const;

 private:
  at::Tensor OwnPart(const at::Tensor& whole) const;
  at::Tensor View(size_t parameter, const at::Tensor& whole) const;

  std::vector<at::Tensor> parameters_;
  ShardLevel level_;
  // Of each parameter in the whole, and of the shard.
  std::vector<int64_t> offsets_;
  int64_t own_offset_ = 0;
  int64_t shard_size_ = 0;
  at::Tensor whole_;
  at::Tensor shard_;
  // Above kOptimizer, it exists only from OpenGradient to Settle.
  at::Tensor gradient_;
  // Each parameter with its freed copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> casts_;
  std::optional<Group::Ticket> gathered_;
  std::optional<Group::Ticket> reduced_;
};

}  // namespace regatta
