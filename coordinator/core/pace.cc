#include "coordinator/core/pace.h"

#include <algorithm>

namespace regatta {
namespace {

constexpr absl::Duration kWindow = absl::Minutes(1);
// At least this many arrivals are kept, however old, so that the pace does not come only from
// stretches that had an evaluation.
constexpr size_t kFewestArrivals = 6;
constexpr size_t kMostArrivals = 1000;
// The share of a first round that must be done before the time left is estimated. Any less says
// more about the round's start than about its pace.
constexpr double kLeastShare = 0.05;

}  // namespace

bool Pace::Observe(Mark mark, absl::Time now) {
  if (recent_.empty()) {
    recent_.push_back({mark, now});
    now_ = now;
  }
  times_.set_run_seconds(times_.run_seconds() + absl::ToDoubleSeconds(now - now_));
  now_ = now;
  if (mark.round <= recent_.back().mark.round) return false;
  const bool was_disturbed = disturbed_;
  EndStretch(mark.round - recent_.back().mark.round);
  recent_.push_back({mark, now});
  // Once there is another stretch to go by, the first one drops out.
  if (recent_.size() == 3 && std::exchange(loading_counts_, false)) recent_.pop_front();
  while (recent_.size() > kMostArrivals ||
         (recent_.size() > kFewestArrivals && now - recent_[1].time > kWindow))
    recent_.pop_front();
  return was_disturbed;
}

void Pace::EndStretch(uint64_t rounds) {
  if (disturbed_ || (!first_ && rounds > 0)) {
    auto& total = disturbed_ ? *times_.mutable_disturbed() : *times_.mutable_steady();
    total.set_seconds(total.seconds() +
                      absl::ToDoubleSeconds(now_ - recent_.back().time + unseen_));
    total.set_rounds(total.rounds() + rounds);
  }
  first_ = disturbed_ = false;
  unseen_ = absl::ZeroDuration();
}

void Pace::OnFailure(absl::Duration unseen) {
  times_.set_failures(times_.failures() + 1);
  disturbed_ = true;
  unseen_ += unseen;
}

void Pace::Stop() {
  if (!recent_.empty()) EndStretch(0);
  recent_.clear();
  first_ = loading_counts_ = true;
}

void Pace::Describe(double rounds_done, v1::JobStatus& status) const {
  if (times_.has_start_time()) *status.mutable_start_time() = times_.start_time();
  if (times_.has_end_time()) *status.mutable_end_time() = times_.end_time();
  status.set_run_seconds(times_.run_seconds());
  status.set_failures(times_.failures());
  if (const auto& steady = times_.steady(); steady.rounds() > 0 && times_.has_disturbed()) {
    const double usual = steady.seconds() * static_cast<double>(times_.disturbed().rounds()) /
                         static_cast<double>(steady.rounds());
    status.set_lost_seconds(std::max(0.0, times_.disturbed().seconds() - usual));
  }
  if (recent_.empty() || status.total_rounds() < status.round()) return;
  const auto left = static_cast<double>(status.total_rounds() - status.round());
  const auto& [first, last] = std::pair(recent_.front(), recent_.back());
  const double open = absl::ToDoubleSeconds(now_ - last.time);
  const double span = absl::ToDoubleSeconds(last.time - first.time);
  if (span > 0) {
    const double per_round = span / static_cast<double>(last.mark.round - first.mark.round);
    status.set_seconds_left(std::max(
        0.0, left * per_round - std::min(open, span / static_cast<double>(recent_.size() - 1))));
    status.set_samples_per_second(std::max(0.0, static_cast<double>(last.mark.samples) -
                                                    static_cast<double>(first.mark.samples)) /
                                  span);
  } else if (rounds_done >= kLeastShare) {
    status.set_seconds_left(std::max(0.0, (left - rounds_done) * open / rounds_done));
  }
}

}  // namespace regatta
