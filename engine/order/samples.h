// Which samples a shard has, and in what order it trains on them. All of it follows from the job's
// seed, the shard and the position, so any worker gets the same batches.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/job/plan.h"

namespace regatta {

// A job's split of `count` training samples. Only `dirichlet` needs their `labels`, and it is drawn
// once, for all the shards together.
class ShardSplit {
 public:
  ShardSplit(Plan plan, size_t count, std::span<const int32_t> labels);

  // Ascending. A local shard, or the one stream that workers share, has all the samples.
  std::vector<uint32_t> IndicesOf(uint32_t shard) const;

 private:
  Plan plan_;
  size_t count_;
  // By shard. Empty unless the partition is `dirichlet`.
  std::vector<std::vector<uint32_t>> drawn_;
};

// 0, 1, and so on.
std::vector<uint32_t> FirstIndices(size_t count);

// A shard's samples as an endless stream: each epoch is a new shuffle of all of them.
class SampleStream {
 public:
  SampleStream(std::vector<uint32_t> indices, uint64_t seed, uint32_t shard)
      : indices_(std::move(indices)), seed_(seed), shard_(shard) {}

  size_t epoch_size() const { return indices_.size(); }
  // The samples at positions [begin, end).
  std::vector<uint32_t> Slice(uint64_t begin, uint64_t end);
  // For the dropout and the augmentation of the batch that begins there.
  uint64_t SeedAt(uint64_t position) const;

 private:
  std::vector<uint32_t> indices_;
  uint64_t seed_;
  uint32_t shard_;
  std::optional<uint64_t> epoch_;
  std::vector<uint32_t> shuffled_;
};

}  // namespace regatta
