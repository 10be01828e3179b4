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

  // Prefetch starts to bring the parameters up to date, unless they already are. Gather also waits
  // for that, like Group::Await if `on_host`, and otherwise like Group::Follow.
  void Prefetch(Group& group);
  absl::Status Gather(Group& group, bool on_host);
  // Under kFull, frees the parameters. `saved` means that this is called within an Autocast scope,
  // and that a graph holds the scope's cast copies of the parameters. Those copies are then freed
  // too, and the next Gather makes them again.
  void Release(bool saved);
  // Call this once the optimiser has stepped the shard, so that the parameters are gathered again.
  void Invalidate() { gathered_.reset(); }

  void ZeroGradient();
  // Gives the parameters somewhere to add their gradients.
  absl::Status OpenGradient(Group& group);
  // Reduce starts to sum the gradients over the ranks. Settle waits for that as Group::Follow does,
  // and adds the result to the shard's gradient.
  void Reduce(Group& group);
  absl::Status Settle(Group& group);

  // Where a parameter's values begin and end in the shard. The shard has none of them unless begin
  // < end.
  std::pair<int64_t, int64_t> OwnRange(size_t parameter) const;
  // These convert between whole tensors and `sharded`, which is sharded as the parameters are: the
  // shard itself, or one of the optimiser's state tensors for it. `parameter` counts within the
  // block.
  void KeepOwnPart(size_t parameter, const at::Tensor& value, const at::Tensor& sharded) const;
  absl::StatusOr<std::vector<at::Tensor>> Assemble(const at::Tensor& sharded, Group& group) const;

 private:
  at::Tensor OwnPart(const at::Tensor& whole) const;
  at::Tensor View(size_t parameter, const at::Tensor& whole) const;

  std::vector<at::Tensor> parameters_;
  ShardLevel level_;
  // The offset of each parameter in `whole_`, and the offset of this rank's shard there.
  std::vector<int64_t> offsets_;
  int64_t own_offset_ = 0;
  int64_t shard_size_ = 0;
  at::Tensor whole_;
  at::Tensor shard_;
  // The whole gradient. Above kOptimizer, it exists only from OpenGradient to Settle.
  at::Tensor gradient_;
  // Each parameter with the cast copy of it that Release has freed.
  std::vector<std::pair<at::Tensor, at::Tensor>> casts_;
  std::optional<Group::Ticket> gathered_;
  std::optional<Group::Ticket> reduced_;
};

}  // namespace regatta
