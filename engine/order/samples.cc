#include "engine/order/samples.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "common/base/random.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// The running sums of one draw of Dirichlet(alpha, ..., alpha): from 0 to exactly 1.
std::vector<double> DirichletBounds(Random& random, double alpha, size_t shards) {
  std::vector<double> logs(shards);
  for (double& value : logs) value = random.LogGamma(alpha);
  const double largest = std::ranges::max(logs);
  std::vector<double> bounds = {0};
  for (const double value : logs) bounds.push_back(bounds.back() + std::exp(value - largest));
  const double total = bounds.back();
  for (double& bound : bounds) bound /= total;
  return bounds;
}

std::vector<std::vector<uint32_t>> DirichletShards(const v1::JobSpec& spec,
                                                   std::span<const int32_t> labels) {
  std::map<int32_t, std::vector<uint32_t>> classes;
  for (uint32_t i = 0; i < labels.size(); ++i) classes[labels[i]].push_back(i);
  std::vector<std::vector<uint32_t>> shards(spec.workers().count());
  for (auto& [label, members] : classes) {
    Random random(spec.seed(), Stream::kDirichlet, {static_cast<uint64_t>(label)});
    const std::vector<double> bounds = DirichletBounds(
        random, spec.data().partition().dirichlet().alpha(), spec.workers().count());
    random.Shuffle(members);
    const auto cut = [&bounds, size = members.size()](size_t i) {
      return std::llround(bounds[i] * static_cast<double>(size));
    };
    for (size_t i = 0; i < shards.size(); ++i)
      shards[i].insert(shards[i].end(), members.begin() + cut(i), members.begin() + cut(i + 1));
  }
  for (std::vector<uint32_t>& indices : shards) std::ranges::sort(indices);
  return shards;
}

}  // namespace

ShardSplit::ShardSplit(Plan plan, size_t count, std::span<const int32_t> labels)
    : plan_(std::move(plan)), count_(count) {
  if (plan_.job().data().partition().has_dirichlet()) drawn_ = DirichletShards(plan_.job(), labels);
}

std::vector<uint32_t> ShardSplit::IndicesOf(uint32_t shard) const {
  if (!drawn_.empty()) return drawn_.at(shard);
  const v1::JobSpec& spec = plan_.job();
  const bool strided = spec.data().partition().has_strided() && !plan_.one_stream;
  std::vector<uint32_t> indices;
  for (size_t i = strided ? shard : 0; i < count_; i += strided ? spec.workers().count() : 1) {
    indices.push_back(i);
  }
  return indices;
}

std::vector<uint32_t> FirstIndices(size_t count) {
  std::vector<uint32_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

std::vector<uint32_t> SampleStream::Slice(uint64_t begin, uint64_t end) {
  std::vector<uint32_t> slice;
  slice.reserve(end - begin);
  for (uint64_t position = begin; position < end; ++position) {
    if (const uint64_t epoch = position / epoch_size(); epoch != epoch_) {
      shuffled_ = indices_;
      Random(seed_, Stream::kShuffle, {shard_, epoch}).Shuffle(shuffled_);
      epoch_ = epoch;
    }
    slice.push_back(shuffled_[position % epoch_size()]);
  }
  return slice;
}

uint64_t SampleStream::SeedAt(uint64_t position) const {
  const uint64_t own = Random(seed_, Stream::kDropout, {shard_}).Next();
  return Random(own, Stream::kDropout, {position}).Next();
}

}  // namespace regatta
