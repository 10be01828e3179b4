#include "common/job/deal.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/numeric/int128.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// Takes at most `most` samples of one epoch.
v1::SampleRange Take(v1::DataPosition& position, uint64_t epoch_size, uint64_t most) {
  if (position.owed().empty()) {
    const uint64_t begin = position.cursor();
    position.set_cursor(begin + std::min(most, epoch_size - begin % epoch_size));
    return MakeRange(begin, position.cursor());
  }
  v1::SampleRange& owed = *position.mutable_owed(0);
  const uint64_t begin = owed.begin();
  const uint64_t end = begin + std::min(most, SizeOf(owed));
  owed.set_begin(end);
  if (SizeOf(owed) == 0) position.mutable_owed()->DeleteSubrange(0, 1);
  return MakeRange(begin, end);
}

}  // namespace

v1::SampleRange MakeRange(uint64_t begin, uint64_t end) {
  v1::SampleRange range;
  range.set_begin(begin);
  range.set_end(end);
  return range;
}

void AppendRange(const v1::SampleRange& range, RangeList& list) {
  if (!list.empty() && list.rbegin()->end() == range.begin()) {
    list.rbegin()->set_end(range.end());
  } else {
    *list.Add() = range;
  }
}

Ranges Split(const v1::SampleRange& range, std::span<const double> weights, uint64_t unit) {
  const uint64_t units = DivideRoundingUp(SizeOf(range), unit);
  const uint64_t least = units >= weights.size() ? 1 : 0;
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  const bool even = std::ranges::min(weights) == std::ranges::max(weights);
  const auto position = [&](uint64_t cut) {
    return std::min(range.begin() + cut * unit, range.end());
  };
  Ranges parts;
  double so_far = 0;
  uint64_t cut = 0;
  for (size_t done = 1; done <= weights.size(); ++done) {
    so_far += weights[done - 1];
    // In whole numbers, even parts differ by at most a unit.
    const uint64_t fair = even ? units * done / weights.size()
                               : std::llround(static_cast<double>(units) * (so_far / total));
    const uint64_t next = std::clamp(fair, cut + least, units - least * (weights.size() - done));
    parts.push_back(MakeRange(position(std::exchange(cut, next)), position(next)));
  }
  return parts;
}

std::vector<double> WeightsOf(std::vector<double> speeds) {
  const auto known = static_cast<double>(std::ssize(speeds) - std::ranges::count(speeds, 0));
  const double mean = known == 0 ? 1 : std::accumulate(speeds.begin(), speeds.end(), 0.0) / known;
  std::ranges::replace(speeds, 0.0, mean);
  return speeds;
}

Deal DealRound(const Plan& plan, uint64_t epoch_size, const v1::DataPosition& from,
               const std::vector<double>& speeds, bool owed_only) {
  const v1::JobSpec& job = plan.job();
  const std::vector<double> weights =
      IsBalanced(job) ? WeightsOf(speeds) : std::vector<double>(speeds.size(), 1);
  // A worker that steps alone should not take a whole step on a scrap of a batch.
  const uint64_t unit = IsBalanced(job) && plan.sync_every > 0 ? job.batch_size() : 1;
  // For a moment, a mesh may have both a displaced worker and the one that replaces it.
  uint64_t batches = plan.steps_together() ? job.workers().count() : speeds.size();
  if (plan.joined_batch_shrinks) batches = std::min<uint64_t>(batches, speeds.size());
  const uint64_t per_step = batches * job.batch_size();
  Deal deal{.shares = std::vector<Ranges>(speeds.size()), .next = from};
  for (uint64_t steps = plan.work.steps; steps > 0 && !(owed_only && deal.next.owed().empty());) {
    const v1::SampleRange run = Take(deal.next, epoch_size, steps * per_step);
    steps -= DivideRoundingUp(SizeOf(run), per_step);
    const Ranges parts = Split(run, weights, unit);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (SizeOf(parts[i]) > 0) deal.shares[i].push_back(parts[i]);
    }
  }
  return deal;
}

size_t UpdatesNeeded(const Plan& plan) {
  const v1::JobSpec& job = plan.job();
  const size_t quota = plan.shards_per_round;
  const size_t least = job.workers().min();
  const size_t spare = std::min<size_t>(quota, SeatsOf(job) - least);
  return std::max(std::min(quota, least), quota - spare);
}

uint64_t StepsPerEpoch(const v1::JobSpec& job, uint64_t epoch_size) {
  return DivideRoundingUp(epoch_size, uint64_t{job.batch_size()} * job.workers().count());
}

v1::SampleRange SiteShare(const v1::JobSpec& job, uint64_t epoch_size, uint64_t rows,
                          uint64_t step) {
  const uint64_t per_epoch = StepsPerEpoch(job, epoch_size);
  const auto position_after = [&](uint64_t steps) {
    const uint64_t by_all = steps % per_epoch * job.batch_size() * job.workers().count();
    return steps / per_epoch * rows + absl::Uint128Low64(absl::uint128(rows) * by_all / epoch_size);
  };
  return MakeRange(position_after(step), position_after(step + 1));
}

}  // namespace regatta
