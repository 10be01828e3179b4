#include "worker/host/script_shares.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

// Limits on one forecast. They are large, because a script's loader is idle between two forecasts.
constexpr uint64_t kForecastSteps = 256;
constexpr uint64_t kForecastSamples = 1 << 22;

// Sets the step of a batch in the round that follows `so_far`.
void Place(const ScriptShares& shares, const JobCounters& so_far, internal::Batch& batch) {
  const Plan& plan = shares.session.plan();
  const auto round = static_cast<double>(so_far.round);
  const StepSpan steps = plan.steps_together()
                             ? StepSpan{round, round + 1, 0}
                             : StepsOf(plan, so_far, so_far.round + 1, so_far.epoch_size);
  PlaceBatch(plan, steps, shares.session.tracker().ScheduleAt(so_far, shares.schedule_has_end),
             shares.schedule_has_end, batch);
}

// Where the round after `so_far` begins. The stream of pooled samples is then at `cursor`.
internal::Batch StartOf(const ScriptShares& shares, const JobCounters& so_far, uint64_t cursor) {
  const Plan& plan = shares.session.plan();
  internal::Batch start;
  Place(shares, so_far, start);
  // Unlike a batch's seed, this seed is the same on every rank.
  start.set_seed(Random(plan.job().seed(), Stream::kAugmentation, {so_far.round}).Next());
  const uint64_t rows = std::max<uint64_t>(shares.stream().epoch_size(), 1);
  if (plan.steps_together()) {
    start.set_epoch(shares.session.tracker().EpochAt(so_far));
  } else {
    start.set_epoch((IsLocal(plan.job()) ? PositionAfter(plan, so_far.round, rows) : cursor) /
                    rows);
  }
  return start;
}

}  // namespace

absl::StatusOr<internal::Share> ScriptShares::InHand() const {
  const ProgressTracker& tracker = session.tracker();
  const v1::JobSpec& job = session.plan().job();
  const JobCounters so_far = tracker.counters();
  internal::Share share;
  share.set_round(so_far.round);
  *share.mutable_eval_metrics() = tracker.progress().eval().metrics();
  *share.mutable_place() = StartOf(*this, so_far, tracker.progress().position().cursor());
  if (tracker.evaluating()) {
    share.set_evaluate(true);
    const v1::SampleRange tests = tracker.TestShareOf(session.attempt(), session.rank());
    *share.mutable_batches() = data.TestBatches(tests.begin(), tests.end()).batches();
    return share;
  }
  share.set_continued(session.continued());
  const Deal deal = IsLocal(job) ? Deal() : tracker.DealFor(session.attempt());
  uint64_t joined = IsLocal(job) ? uint64_t{job.batch_size()} * job.workers().count() : 0;
  for (const Ranges& ranges : deal.shares) {
    for (const v1::SampleRange& range : ranges) joined += SizeOf(range);
  }
  share.set_joined_samples(joined);
  *share.mutable_next_place() = StartOf(
      *this, {so_far.epoch_size, so_far.round + 1, so_far.samples + joined}, deal.next.cursor());
  const BatchPlan batches =
      tracker.BatchesOf(session.attempt(), session.worker(), stream().epoch_size());
  while (!session.continued()) {
    ASSIGN_OR_RETURN(const std::optional<PlannedBatch> planned, batches());
    if (!planned) break;
    internal::Batch& batch = *share.add_batches() = DescribeBatch(*planned, stream());
    Place(*this, so_far, batch);
    // Samples that a lost worker owed from an earlier epoch count as part of the current epoch.
    batch.set_epoch(std::max(batch.epoch(), share.place().epoch()));
  }
  return share;
}

internal::Batches ScriptShares::Forecast() const {
  const uint64_t rows = stream().epoch_size();
  const uint64_t epoch = session.tracker().EpochAt(session.tracker().counters());
  internal::Batches forecast;
  uint64_t samples = 0;
  for (const v1::SampleRange& range :
       session.tracker().Forecast(session.attempt(), session.worker(), rows, kForecastSteps)) {
    if (range.begin() / rows != epoch || samples > kForecastSamples) break;
    *forecast.add_batches() = DescribeBatch({range.begin(), range.end()}, stream());
    samples += SizeOf(range);
  }
  return forecast;
}

}  // namespace regatta
