#include "coordinator/core/balanced_group.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

// The longest lease. It is also how quickly a measured speed follows a change.
constexpr double kLeaseSeconds = 2;
constexpr uint64_t kLeaseGrowth = 4;
// A worker too slow to be of use gets a batch this often, in case it has sped up.
constexpr absl::Duration kRemeasureAfter = absl::Seconds(30);

}  // namespace

BalancedGroup::BalancedGroup(v1::Task task, const v1::SampleRange& samples, uint64_t batch_size)
    : task_(std::move(task)),
      total_(SizeOf(samples)),
      batch_size_(batch_size),
      pool_{samples},
      pooled_(total_) {}

std::list<BalancedGroup::Share>::iterator BalancedGroup::Held(const Member& member) {
  return std::ranges::find(shares_, member.incarnation, &Share::holder);
}

uint64_t BalancedGroup::LeaseSize(const Roster& roster, const Member& member,
                                  absl::Time now) const {
  const double own = roster.Speed(member.id);
  if (own == 0 || now - roster.MeasuredAt(member.id) > kRemeasureAfter) return batch_size_;
  const auto speed_of = [&](const std::string& id) {
    const double speed = roster.Speed(id);
    return speed > 0 ? speed : own;
  };

  double others = 0;
  double fastest = 0;
  auto unfinished = static_cast<double>(pooled_);
  for (const Share& share : shares_) {
    if (share.holder == 0 || share.holder == member.incarnation || share.closed) continue;
    const double speed = speed_of(share.worker);
    const double trained = speed * absl::ToDoubleSeconds(now - share.began.value_or(now));
    unfinished += std::max(0.0, static_cast<double>(SizeOf(share.ranges.back())) - trained);
    others += speed;
    fastest = std::max(fastest, speed);
  }
  const auto batch = static_cast<double>(std::min(batch_size_, pooled_));
  if (fastest > own && batch / own > unfinished / others) return 0;

  double everyone = 0;
  for (const auto& [slot, other] : roster.members()) everyone += speed_of(other.id);
  const double fair_share = static_cast<double>(pooled_) * own / everyone;
  // Leases start small in each round, in case the speed has changed since it was measured.
  const auto held = std::ranges::find(shares_, member.incarnation, &Share::holder);
  const uint64_t ramp = held == shares_.end() ? 0 : kLeaseGrowth * SizeOf(held->ranges.back());
  const uint64_t wanted =
      std::min(ramp, static_cast<uint64_t>(std::min(fair_share / 2, own * kLeaseSeconds)));
  return std::max(wanted / batch_size_, uint64_t{1}) * batch_size_;
}

std::optional<v1::SampleRange> BalancedGroup::Take(const Roster& roster, const Member& member,
                                                   absl::Time now) {
  if (pool_.empty()) {
    for (const Share& share : shares_) {
      if (share.holder != 0) continue;
      for (const v1::SampleRange& range : share.ranges)
        pooled_ += SizeOf(pool_.emplace_back(range));
    }
    shares_.remove_if([](const Share& share) { return share.holder == 0; });
  }
  const uint64_t size = pool_.empty() ? 0 : LeaseSize(roster, member, now);
  if (size == 0) return std::nullopt;
  v1::SampleRange range = pool_.front();
  range.set_end(std::min(range.end(), range.begin() + size));
  pool_.front().set_begin(range.end());
  if (SizeOf(pool_.front()) == 0) pool_.pop_front();
  pooled_ -= SizeOf(range);
  return range;
}

void BalancedGroup::Deal(Roster& roster, const Assign& assign, absl::Time now) {
  for (Member* member : roster.Available()) {
    auto share = std::ranges::find(shares_, member->id, &Share::worker);
    if (share == shares_.end()) {
      const std::optional<v1::SampleRange> range = Take(roster, *member, now);
      if (!range) continue;
      share = shares_.emplace(shares_.end());
      share->worker = member->id;
      share->ranges = {*range};
      share->task = task_;
      v1::Task::Train& train = *share->task.mutable_train();
      train.set_shard(member->slot);
      absl::StrAppend(train.mutable_resume_key(), "/", ++shares_made_);
    }
    share->holder = member->incarnation;
    assign(*member, share->task);
  }
}

int BalancedGroup::Fail(const Member& member) {
  Share& share = *Held(member);
  share.holder = 0;
  share.closed = false;
  share.began.reset();
  share.resumed = true;
  return 0;
}

absl::StatusOr<v1::LeaseResponse> BalancedGroup::Lease(Roster& roster, const Member& member,
                                                       uint32_t sequence, absl::Time now) {
  Share& share = *Held(member);
  if (sequence > share.ranges.size()) {
    return absl::InvalidArgumentError(absl::StrCat("lease ", share.ranges.size(), " comes next."));
  }
  if (sequence == 0 && !share.resumed && !share.began) share.began = now;
  if (sequence == share.ranges.size() && !share.closed) {
    if (const double seconds = absl::ToDoubleSeconds(now - share.began.value_or(now));
        seconds > 0) {
      roster.Measure(member.id, static_cast<double>(SizeOf(share.ranges.back())) / seconds,
                     std::min(1.0, seconds / kLeaseSeconds), now);
    }
    const auto range = member.draining ? std::nullopt : Take(roster, member, now);
    if (range) share.ranges.push_back(*range);
    share.closed = !range;
    share.began = now;
  }
  v1::LeaseResponse response;
  if (sequence < share.ranges.size()) *response.mutable_range() = share.ranges[sequence];
  response.set_progress(1 - static_cast<double>(pooled_) / static_cast<double>(total_));
  return response;
}

absl::Status BalancedGroup::Complete(const Member& member, Outcome outcome) {
  const auto share = Held(member);
  uint64_t leased = 0;
  for (const v1::SampleRange& range : share->ranges) {
    leased += SizeOf(range);
    if (!outcome.ranges.empty() && outcome.ranges.back().end() == range.begin()) {
      outcome.ranges.back().set_end(range.end());
    } else {
      outcome.ranges.push_back(range);
    }
  }
  if (outcome.result.samples() != leased) {
    return absl::InvalidArgumentError(absl::StrCat("it covers ", outcome.result.samples(),
                                                   " samples, but ", leased, " were leased."));
  }
  outcome.shard = share->task.train().shard();
  outcomes_.push_back(std::move(outcome));
  shares_.erase(share);
  return absl::OkStatus();
}

std::vector<Outcome> BalancedGroup::Outcomes() const {
  std::vector<Outcome> outcomes = outcomes_;
  std::ranges::stable_sort(outcomes, {}, &Outcome::shard);
  return outcomes;
}

}  // namespace regatta
