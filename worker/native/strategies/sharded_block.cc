#include "worker/native/strategies/sharded_block.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "common/base/status_macros.h"
#include "worker/native/models/autocast.h"
#include "worker/native/models/storage.h"

namespace regatta {
namespace {

// The alignment, in values. Vectorised kernels, on CPUs and GPUs, want their tensors to start on
// such a boundary.
constexpr int64_t kAlignment = 16;

int64_t Aligned(int64_t values) { return (values + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

ShardedBlock::ShardedBlock(std::span<const at::Tensor> parameters, ShardLevel level, int rank,
                           int ranks)
    : parameters_(parameters.begin(), parameters.end()), level_(level) {
  int64_t size = 0;
  for (const at::Tensor& parameter : parameters_) {
    offsets_.push_back(std::exchange(size, Aligned(size + parameter.numel())));
  }
  shard_size_ = Aligned((size + ranks - 1) / ranks);
  own_offset_ = rank * shard_size_;
  const at::Device device = parameters_[0].device();
  whole_ = at::empty({ranks * shard_size_}, device);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].mutable_grad().reset();
    parameters_[i].set_data(View(i, whole_));
  }
  if (level == ShardLevel::kFull) FreeStorage(whole_);
  shard_ = level == ShardLevel::kFull ? at::zeros({shard_size_}, device) : OwnPart(whole_).zero_();
  if (level == ShardLevel::kOptimizer) gradient_ = at::zeros(whole_.sizes(), device);
  shard_.mutable_grad() =
      gradient_.defined() ? OwnPart(gradient_) : at::zeros({shard_size_}, device);
}

at::Tensor ShardedBlock::OwnPart(const at::Tensor& whole) const {
  return whole.narrow(0, own_offset_, shard_size_);
}

// With the parameter's own strides, so a convolution's weights stay channels last.
at::Tensor ShardedBlock::View(size_t parameter, const at::Tensor& whole) const {
  const at::Tensor& like = parameters_[parameter];
  return whole.as_strided(like.sizes(), like.strides(), offsets_[parameter]);
}

void ShardedBlock::Prefetch(Group& group) {
  if (gathered_) return;
  if (level_ == ShardLevel::kFull) {
    AllocateStorage(whole_);
    OwnPart(whole_).copy_(shard_);
  }
  group.AllGather(whole_);
  gathered_ = group.ticket();
}

absl::Status ShardedBlock::Gather(Group& group, bool on_host) {
  Prefetch(group);
  const Group::Ticket ticket = gathered_.value_or(0);
  RETURN_IF_ERROR(on_host ? group.Await(ticket) : group.Follow(ticket));
  for (const auto& [parameter, cast] : std::exchange(casts_, {})) {
    AllocateStorage(cast);
    cast.copy_(parameter);
  }
  return absl::OkStatus();
}

void ShardedBlock::Release(bool saved) {
  if (level_ != ShardLevel::kFull || !gathered_) return;
  for (const at::Tensor& parameter : parameters_) {
    if (!saved || parameter.dim() < 2) continue;
    // Writing through variable_data does not count as a change to what the graph has saved.
    casts_.emplace_back(parameter.variable_data(), Autocast::CopyOf(parameter).variable_data());
    FreeStorage(casts_.back().second);
  }
  FreeStorage(whole_);
  gathered_.reset();
}

void ShardedBlock::ZeroGradient() {
  (level_ == ShardLevel::kOptimizer ? gradient_ : shard_.grad()).zero_();
}

absl::Status ShardedBlock::OpenGradient(Group& group) {
  RETURN_IF_ERROR(Settle(group));
  if (!gradient_.defined()) gradient_ = at::zeros(whole_.sizes(), whole_.device());
  for (size_t i = 0; i < parameters_.size(); ++i)
    parameters_[i].mutable_grad() = View(i, gradient_);
  return absl::OkStatus();
}

void ShardedBlock::Reduce(Group& group) {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  group.ReduceScatter(gradient_);
  reduced_ = group.ticket();
}

absl::Status ShardedBlock::Settle(Group& group) {
  if (!reduced_) return absl::OkStatus();
  RETURN_IF_ERROR(group.Follow(*reduced_));
  reduced_.reset();
  if (level_ != ShardLevel::kOptimizer) {
    shard_.grad().add_(OwnPart(std::exchange(gradient_, at::Tensor())));
  }
  return absl::OkStatus();
}

std::pair<int64_t, int64_t> ShardedBlock::OwnRange(size_t parameter) const {
  const int64_t start = offsets_[parameter] - own_offset_;
  return {std::max<int64_t>(start, 0),
          std::min(start + parameters_[parameter].numel(), shard_size_)};
}

void ShardedBlock::KeepOwnPart(size_t parameter, const at::Tensor& value,
                               const at::Tensor& sharded) const {
  const at::Tensor& like = parameters_[parameter];
  const auto [begin, end] = OwnRange(parameter);
  if (begin >= end) return;
  const at::Tensor laid_out =
      like.is_contiguous() ? value : at::empty_strided(like.sizes(), like.strides()).copy_(value);
  sharded.narrow(0, begin, end - begin)
      .copy_(laid_out.as_strided({like.numel()}, {1})
                 .narrow(0, own_offset_ + begin - offsets_[parameter], end - begin));
}

absl::StatusOr<std::vector<at::Tensor>> ShardedBlock::Assemble(const at::Tensor& sharded,
                                                               Group& group) const {
  const at::Tensor whole = at::empty(whole_.sizes(), whole_.device());
  OwnPart(whole).copy_(sharded);
  group.AllGather(whole);
  RETURN_IF_ERROR(group.Await());
  std::vector<at::Tensor> values;
  values.reserve(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) values.push_back(View(i, whole));
  return values;
}

}  // namespace regatta
