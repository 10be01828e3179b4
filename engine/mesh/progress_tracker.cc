#include "engine/mesh/progress_tracker.h"

#include <algorithm>

#include "common/base/time.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr uint64_t kStepsPerLine = 100;
// It keeps a checkpoint's lines within one message.
constexpr size_t kMaxBacklog = 100000;
constexpr int kDepartedRemembered = 16;
// A speed follows a change within about this time, or this many commits.
constexpr double kSpeedSeconds = 1;
constexpr double kSpeedCommits = 20;

size_t EntriesIn(const v1::RoundMetrics& line) {
  size_t entries = 1 + line.ranges_size();
  for (const v1::UpdateMetrics& update : line.updates()) entries += 1 + update.ranges_size();
  return entries;
}

// `Tally` is a line or one of its updates.
template <typename Tally>
void AddSamples(const v1::Contribution& part, Tally& tally) {
  if (part.samples() == 0) return;
  const double before = tally.train_loss() * static_cast<double>(tally.samples());
  tally.set_samples(tally.samples() + part.samples());
  tally.set_train_loss((before + part.loss_sum()) / static_cast<double>(tally.samples()));
}

v1::UpdateMetrics& UpdateOf(const v1::Replica& replica, v1::RoundMetrics& line) {
  auto& updates = *line.mutable_updates();
  const auto found = std::ranges::find(updates, replica.worker(), &v1::UpdateMetrics::worker);
  v1::UpdateMetrics& update = found == updates.end() ? *updates.Add() : *found;
  update.set_worker(replica.worker());
  update.set_shard(replica.slot());
  return update;
}

bool IsMultiple(uint64_t round, uint64_t every) { return every > 0 && round % every == 0; }

}  // namespace

ProgressTracker::ProgressTracker(v1::JobSpec spec, v1::DataSummary data,
                                 internal::TrackerState state)
    : spec_(std::move(spec)), data_(std::move(data)), state_(std::move(state)) {
  for (int i = 0; i < state_.lines_size() - (state_.line_open() ? 1 : 0); ++i) {
    backlog_ += EntriesIn(state_.lines(i));
  }
}

internal::TrackerState ProgressTracker::StateAt(const v1::MeshProgress& checkpoint) {
  internal::TrackerState state;
  *state.mutable_progress() = checkpoint;
  state.set_stored_round(checkpoint.round());
  state.set_evaluation_due(checkpoint.evaluation_due());
  return state;
}

bool ProgressTracker::Suits(const v1::Assignment& assignment) const {
  // A job that went back to its very start may have agreed on other sites' data.
  if (assignment.data().SerializeAsString() != data_.SerializeAsString()) return false;
  const v1::Task& task = assignment.task();
  if (progress().version().generation() == task.ref().generation()) return true;
  // After a damaged checkpoint, the lines that would lead on from the one before it are gone.
  const v1::MeshProgress& checkpoint = task.replicate().checkpoint();
  // And a peer that stopped for a pause may have stored one in the middle of a line.
  const int closed = state_.lines_size() - (state_.line_open() ? 1 : 0);
  const bool ends_a_line =
      std::any_of(state_.lines().begin(), state_.lines().begin() + closed,
                  [&](const auto& line) { return line.round() == checkpoint.round(); });
  return OrderOf(progress().version()) >= OrderOf(checkpoint.version()) &&
         (state_.stored_round() == checkpoint.round() ||
          (state_.stored_round() < checkpoint.round() && ends_a_line));
}

bool ProgressTracker::finished() const {
  return progress().round() ==
         TotalRounds(spec_, {data_.train_samples(), progress().round(), progress().samples(),
                             !progress().position().owed().empty()});
}

bool ProgressTracker::halted() const {
  return finished() || state_.regrouping() || backlog_ >= kMaxBacklog;
}

bool ProgressTracker::Disbands() const {
  return state_.regrouping() && state_.stored_round() >= progress().round();
}

std::vector<v1::RoundMetrics> ProgressTracker::TakeEarlierLines() {
  auto& lines = *state_.mutable_lines();
  const int count = std::max(0, lines.size() - 1);
  std::vector<v1::RoundMetrics> earlier(lines.begin(), lines.begin() + count);
  for (const v1::RoundMetrics& line : earlier) backlog_ -= EntriesIn(line);
  lines.DeleteSubrange(0, count);
  return earlier;
}

bool ProgressTracker::CheckpointIsLate() const {
  return spec_.checkpoint().has_interval() && absl::Seconds(state_.seconds_since_checkpoint()) >=
                                                  FromProto(spec_.checkpoint().interval());
}

double ProgressTracker::SpeedOf(const std::string& worker) const {
  const auto found = std::ranges::find(progress().workers(), worker, &v1::JobWorker::id);
  return found == progress().workers().end() ? 0 : found->samples_per_second();
}

uint64_t ProgressTracker::EpochsDone() const {
  return IsLocal(spec_) ? progress().round() / StepsPerEpoch(spec_, data_.train_samples())
                        : progress().samples() / data_.train_samples();
}

Deal ProgressTracker::DealFor(const v1::Attempt& attempt) const {
  std::vector<double> speeds;
  for (const std::string& worker : attempt.dealt()) speeds.push_back(SpeedOf(worker));
  return DealRound(spec_, data_.train_samples(), progress().position(), speeds,
                   /*owed_only=*/SyncEvery(spec_) > 0 && progress().round() >= TotalRounds(spec_));
}

Ranges ProgressTracker::ShareOf(const v1::Attempt& attempt, const std::string& worker) const {
  const auto place = std::ranges::find(attempt.dealt(), worker) - attempt.dealt().begin();
  return DealFor(attempt).shares.at(place);
}

v1::SampleRange ProgressTracker::TestShareOf(const v1::Attempt& attempt, int rank) const {
  if (!state_.evaluation_due()) return {};
  if (IsLocal(spec_)) return MakeRange(0, EvaluationLimit(spec_));
  std::vector<double> speeds;
  for (const v1::Participant& participant : attempt.participants()) {
    speeds.push_back(SpeedOf(participant.replica().worker()));
  }
  return Split(MakeRange(0, std::min(EvaluationLimit(spec_), data_.test_samples())),
               WeightsOf(speeds), kEvaluationBatch)[rank];
}

bool ProgressTracker::Commit(const v1::Attempt& attempt, const v1::Verdict& verdict,
                             absl::Duration elapsed, absl::Time date) {
  const double seconds = absl::ToDoubleSeconds(elapsed);
  const bool review = reviewing();
  // Shards are gathered within the review, so one that was not meant for that takes another.
  const bool at_hand = review && (!IsSharded(spec_) || WantsCheckpoint());
  const auto& parts = verdict.contributions();
  if (attempt.regroup() || std::ranges::any_of(parts, &v1::Contribution::leaving)) {
    state_.set_regrouping(IsSharded(spec_));
  }
  bool checkpoint = WantsCheckpoint();
  for (const v1::Contribution& part : parts) {
    checkpoint |= part.wants_checkpoint();
    state_.set_stored_round(std::max(state_.stored_round(), part.checkpoint_round()));
  }
  int stored = 0;
  while (stored < state_.lines_size() && state_.lines(stored).round() <= state_.stored_round()) {
    backlog_ -= EntriesIn(state_.lines(stored++));
  }
  state_.mutable_lines()->DeleteSubrange(0, stored);

  v1::MeshProgress& progress = *state_.mutable_progress();
  *progress.mutable_version() = verdict.version();
  if (review) checkpoint |= CommitReview(attempt, verdict);
  state_.set_checkpoint_due(checkpoint && !at_hand);
  state_.set_seconds_since_checkpoint(
      checkpoint && at_hand ? 0 : state_.seconds_since_checkpoint() + seconds);
  if (review) return checkpoint && at_hand;
  v1::RoundMetrics& line =
      state_.line_open() ? *state_.mutable_lines()->rbegin() : *state_.add_lines();
  line.set_seconds(line.seconds() + seconds);
  progress.set_train_seconds(progress.train_seconds() + seconds);
  *line.mutable_time() = *progress.mutable_commit_time() = ToProto(date);
  CommitRound(attempt, verdict, line);
  return false;
}

void ProgressTracker::CloseLine() {
  if (state_.line_open()) backlog_ += EntriesIn(*state_.lines().rbegin());
  state_.set_line_open(false);
}

void ProgressTracker::AddLateLoss(double loss_sum, absl::Duration elapsed) {
  v1::MeshProgress& progress = *state_.mutable_progress();
  v1::RoundMetrics& line = *state_.mutable_lines()->rbegin();
  line.set_train_loss(line.train_loss() + loss_sum / static_cast<double>(line.samples()));
  line.mutable_updates(0)->set_train_loss(line.train_loss());
  progress.set_train_loss(line.train_loss());
  line.set_seconds(line.seconds() + absl::ToDoubleSeconds(elapsed));
  progress.set_train_seconds(progress.train_seconds() + absl::ToDoubleSeconds(elapsed));
}

void ProgressTracker::CommitRound(const v1::Attempt& attempt, const v1::Verdict& verdict,
                                  v1::RoundMetrics& line) {
  v1::MeshProgress& progress = *state_.mutable_progress();
  const uint64_t epochs_before = EpochsDone();
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    v1::UpdateMetrics& update = UpdateOf(attempt.participants(rank).replica(), line);
    AddSamples(part, update);
    AddSamples(part, line);
    update.set_bytes_sent(update.bytes_sent() + part.bytes_sent());
    progress.set_samples(progress.samples() + part.samples());
    progress.set_bytes_sent(progress.bytes_sent() + part.bytes_sent());
  }
  // The deal follows the speeds, so they change after it.
  IsLocal(spec_) ? NoteOmissions(attempt, line) : Advance(attempt, line);
  Credit(attempt, verdict);
  const uint64_t round = progress.round() + 1;
  progress.set_round(round);
  progress.set_train_loss(line.train_loss());
  line.set_round(round);

  const bool steps = StepsTogether(spec_);
  const bool epoch_ended = EpochsDone() > epochs_before;
  const uint32_t every = spec_.evaluation().every_rounds();
  const bool evaluate =
      finished() || (steps && every == 1 ? epoch_ended : IsMultiple(round, every));
  state_.set_evaluation_due(evaluate && data_.test_samples() > 0);
  progress.set_evaluation_due(state_.evaluation_due());
  if (finished() || IsMultiple(round, spec_.checkpoint().every_rounds())) {
    state_.set_checkpoint_due(true);
  }
  state_.set_line_open(steps && !reviewing() && !epoch_ended && !IsMultiple(round, kStepsPerLine));
  if (!state_.line_open()) backlog_ += EntriesIn(line);
}

void ProgressTracker::Advance(const v1::Attempt& attempt, v1::RoundMetrics& line) {
  Deal deal = DealFor(attempt);
  // The participants are in the order of the deal.
  auto participant = attempt.participants().begin();
  for (int place = 0; place < attempt.dealt_size(); ++place) {
    const Ranges& share = deal.shares[place];
    if (participant == attempt.participants().end() ||
        participant->replica().worker() != attempt.dealt(place)) {
      deal.next.mutable_owed()->Add(share.begin(), share.end());
      continue;
    }
    v1::UpdateMetrics& update = UpdateOf((participant++)->replica(), line);
    RangeList& trained = StepsTogether(spec_) ? *line.mutable_ranges() : *update.mutable_ranges();
    for (const v1::SampleRange& range : share) AppendRange(range, trained);
  }
  *state_.mutable_progress()->mutable_position() = std::move(deal.next);
}

void ProgressTracker::NoteOmissions(const v1::Attempt& attempt, v1::RoundMetrics& line) {
  const auto count = static_cast<int>(spec_.workers().count());
  if (attempt.participants_size() >= count) return;
  std::vector<bool> present(count);
  for (const v1::Participant& participant : attempt.participants()) {
    if (participant.replica().slot() < present.size()) present[participant.replica().slot()] = true;
  }
  auto& omissions = *state_.mutable_progress()->mutable_omissions();
  omissions.Resize(count, 0);
  for (int shard = 0; shard < count; ++shard) {
    if (present[shard]) continue;
    ++omissions[shard];
    if (std::ranges::count(line.omitted_shards(), shard) == 0) line.add_omitted_shards(shard);
  }
}

void ProgressTracker::Credit(const v1::Attempt& attempt, const v1::Verdict& verdict) {
  auto& workers = *state_.mutable_progress()->mutable_workers();
  for (v1::JobWorker& worker : workers) worker.set_phase("left");
  double longest = 0;
  for (const auto& part : verdict.contributions()) longest = std::max(longest, part.busy_seconds());
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    const std::string& id = attempt.participants(rank).replica().worker();
    const auto found = std::ranges::find(workers, id, &v1::JobWorker::id);
    v1::JobWorker& worker = found == workers.end() ? *workers.Add() : *found;
    worker.set_id(id);
    worker.set_phase("training");
    worker.set_precision(part.precision());
    worker.set_samples(worker.samples() + part.samples());
    worker.set_idle_seconds(worker.idle_seconds() + longest - part.busy_seconds());
    if (part.samples() == 0 || part.busy_seconds() <= 0) continue;
    const double speed = static_cast<double>(part.samples()) / part.busy_seconds();
    const double before = worker.samples_per_second();
    const double weight = std::clamp(longest / kSpeedSeconds, 1 / kSpeedCommits, 1.0);
    worker.set_samples_per_second(before == 0 ? speed : before + weight * (speed - before));
  }
  while (std::cmp_greater(workers.size(),
                          std::max<size_t>(spec_.workers().count(), attempt.participants_size()) +
                              kDepartedRemembered)) {
    workers.erase(std::ranges::find(workers, "left", &v1::JobWorker::phase));
  }
}

bool ProgressTracker::CommitReview(const v1::Attempt& attempt, const v1::Verdict& verdict) {
  // The evaluation is still due then.
  if (std::ranges::any_of(verdict.contributions(), &v1::Contribution::pausing)) return false;
  v1::RoundMetrics already_stored;
  v1::RoundMetrics& line =
      state_.lines().empty() ? already_stored : *state_.mutable_lines()->rbegin();
  EvaluationSums sums;
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    const v1::Replica& replica = attempt.participants(rank).replica();
    (*line.mutable_digests())[replica.worker()] = part.digest();
    sums.Add(spec_, replica.slot(), replica.worker(), part);
  }
  state_.set_evaluation_due(false);
  v1::MeshProgress& progress = *state_.mutable_progress();
  progress.clear_evaluation_due();
  if (sums.empty()) return false;
  *line.mutable_eval() = *progress.mutable_eval() = ResultOf(spec_, sums, progress.round());
  if (!IsBetter(progress.eval(), progress.best_eval())) return false;
  *progress.mutable_best_eval() = progress.eval();
  progress.mutable_best_eval()->clear_clients();
  return true;
}

}  // namespace regatta
