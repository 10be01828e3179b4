// Which samples a shard has, and in what order it trains on them. All of it follows from the job's
// seed, the shard and the position, so any worker gets the same batches.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "regatta/v1/job.pb.h"
#include "worker/data/dataset.h"

namespace regatta {

// The shard's indices into the training samples, ascending. A local shard, or the one stream that
// workers share, has all of them.
std::vector<uint32_t> ShardIndices(const v1::JobSpec& spec, std::span<const int32_t> labels,
                                   uint32_t shard);

// 0, 1, and so on.
std::vector<uint32_t> FirstIndices(size_t count);
// A copy of those samples, in that order. Text is not copied.
Samples Subset(const Samples& samples, std::span<const uint32_t> indices);

// A shard's samples as an endless stream: each epoch is a new shuffle of all of them.
class SampleStream {
 public:
  SampleStream(std::vector<uint32_t> indices, uint64_t seed, uint32_t shard)
      : indices_(std::move(indices)), seed_(seed), shard_(shard) {}

  size_t epoch_size() const { return indices_.size(); }
  // The samples at positions [begin, end).
  std::vector<uint32_t> Slice(uint64_t begin, uint64_t end);

 private:
  std::vector<uint32_t> indices_;
  uint64_t seed_;
  uint32_t shard_;
  std::optional<uint64_t> epoch_;
  std::vector<uint32_t> shuffled_;
};

}  // namespace regatta
