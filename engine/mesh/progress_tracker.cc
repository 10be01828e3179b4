#include "engine/mesh/progress_tracker.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/base/time.h"
#include "engine/mesh/schedule_anchor.h"
#include "engine/mesh/worker_figures.h"

namespace regatta {
namespace {

// The most steps in one line of metrics, unless the job has `logging.every_steps`.
constexpr uint64_t kStepsPerLine = 100;
constexpr int kHealsRemembered = 16;
// This limit keeps a checkpoint's lines within one message.
constexpr size_t kMaxBacklog = 100000;

size_t EntriesIn(const v1::RoundMetrics& line) {
  size_t entries = 1 + line.ranges_size();
  for (const v1::UpdateMetrics& update : line.updates()) entries += 1 + update.ranges_size();
  return entries;
}

// `Tally` is a line or one of its updates. The user's own code names its loss among its figures.
template <typename Tally>
void AddSamples(const v1::Contribution& part, bool user_code, Tally& tally) {
  const double before = tally.train_loss() * static_cast<double>(tally.samples());
  if (user_code && tally.samples() == 0) tally.set_train_loss(NAN);
  tally.set_samples(tally.samples() + part.samples());
  if (!user_code && part.samples() > 0)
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

size_t PlaceOf(const v1::Attempt& attempt, const std::string& worker) {
  return std::ranges::find(attempt.dealt(), worker) - attempt.dealt().begin();
}

void NoteHeals(const v1::Attempt& attempt, v1::MeshProgress& progress) {
  auto& heals = *progress.mutable_heals();
  for (const v1::Participant& participant : attempt.participants()) {
    if (!participant.has_from_rank()) continue;
    if (heals.size() == kHealsRemembered) heals.erase(heals.begin());
    v1::MeshProgress::Heal& heal = *heals.Add();
    heal.set_worker(participant.replica().worker());
    heal.set_source(
        attempt.participants(static_cast<int>(participant.from_rank())).replica().worker());
    *heal.mutable_version() = progress.version();
  }
}

// A replica's part of an evaluation.
v1::TaskResult ScoreOf(const v1::Contribution& part) {
  v1::TaskResult score;
  score.set_samples(part.samples());
  score.set_loss_sum(part.loss_sum());
  if (part.has_correct()) score.set_correct(part.correct());
  *score.mutable_metrics() = part.metrics();
  return score;
}

}  // namespace

ProgressTracker::ProgressTracker(Plan plan, v1::DataSummary data, internal::TrackerState state)
    : plan_(std::move(plan)), data_(std::move(data)), state_(std::move(state)) {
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
  // Also, a peer that stopped for a pause may have stored a checkpoint in the middle of a line.
  const int closed = state_.lines_size() - (state_.line_open() ? 1 : 0);
  const bool ends_a_line =
      std::any_of(state_.lines().begin(), state_.lines().begin() + closed,
                  [&](const auto& line) { return line.round() == checkpoint.round(); });
  return OrderOf(progress().version()) >= OrderOf(checkpoint.version()) &&
         (state_.stored_round() == checkpoint.round() ||
          (state_.stored_round() < checkpoint.round() && ends_a_line));
}

JobCounters ProgressTracker::counters() const {
  return {data_.train_samples(), progress().round(), progress().samples(),
          !progress().position().owed().empty()};
}

bool ProgressTracker::finished() const {
  return EndsHere(job(), progress()) || progress().round() == TotalRounds(plan_, counters());
}

bool ProgressTracker::halted() const {
  return finished() || state_.regrouping() || backlog_ >= kMaxBacklog;
}

bool ProgressTracker::Disbands() const {
  return state_.regrouping() && state_.stored_round() >= progress().round();
}

bool ProgressTracker::CheckpointIsLate() const {
  return job().checkpoint().has_interval() && absl::Seconds(state_.seconds_since_checkpoint()) >=
                                                  FromProto(job().checkpoint().interval());
}

uint64_t ProgressTracker::EpochAt(const JobCounters& so_far) const {
  return IsLocal(job()) ? so_far.round / StepsPerEpoch(job(), so_far.epoch_size)
                        : so_far.samples / so_far.epoch_size;
}

Deal ProgressTracker::DealFrom(const v1::Attempt& attempt, const v1::DataPosition& position) const {
  std::vector<double> speeds;
  for (const std::string& worker : attempt.dealt())
    speeds.push_back(DealtSpeedOf(plan_, state_, worker));
  return DealRound(plan_, data_.train_samples(), position, speeds,
                   /*owed_only=*/plan_.sync_every > 0 && progress().round() >= plan_.rounds);
}

Ranges ProgressTracker::ShareOf(const v1::Attempt& attempt, const std::string& worker) const {
  return DealFor(attempt).shares.at(PlaceOf(attempt, worker));
}

BatchPlan ProgressTracker::BatchesOf(const v1::Attempt& attempt, const std::string& worker,
                                     uint64_t rows) const {
  const uint64_t round = progress().round();
  if (!plan_.steps_together()) {
    return IsLocal(job()) ? FixedPlan(plan_, round, round + 1, rows)
                          : RangesPlan(ShareOf(attempt, worker), job().batch_size());
  }
  return RangesPlan(IsLocal(job()) ? Ranges{SiteShare(job(), data_.train_samples(), rows, round)}
                                   : ShareOf(attempt, worker),
                    std::numeric_limits<uint32_t>::max());
}

Ranges ProgressTracker::Forecast(const v1::Attempt& attempt, const std::string& worker,
                                 uint64_t rows, uint64_t steps) const {
  const uint64_t end = std::min(progress().round() + 1 + steps, TotalRounds(plan_, counters()));
  Ranges shares;
  Deal deal = IsLocal(job()) ? Deal() : DealFor(attempt);
  for (uint64_t round = progress().round() + 1; round < end; ++round) {
    if (IsLocal(job())) {
      shares.push_back(SiteShare(job(), data_.train_samples(), rows, round));
      continue;
    }
    deal = DealFrom(attempt, deal.next);
    std::ranges::copy(deal.shares.at(PlaceOf(attempt, worker)), std::back_inserter(shares));
  }
  std::erase_if(shares, [](const v1::SampleRange& share) { return SizeOf(share) == 0; });
  return shares;
}

StepSpan ProgressTracker::ScheduleAt(const JobCounters& so_far, bool has_end) const {
  return OnSchedule(state_.schedule(), StepsOf(plan_, so_far, so_far.round + 1, so_far.epoch_size),
                    has_end);
}

v1::SampleRange ProgressTracker::TestShareOf(const v1::Attempt& attempt, int rank) const {
  if (!state_.evaluation_due()) return {};
  if (IsLocal(job())) return MakeRange(0, EvaluationLimit(job()));
  std::vector<double> speeds;
  for (const v1::Participant& participant : attempt.participants()) {
    speeds.push_back(
        plan_.sharded && IsScript(job()) ? 1 : SpeedOf(state_, participant.replica().worker()));
  }
  return Split(MakeRange(0, std::min(EvaluationLimit(job()), data_.test_samples())),
               WeightsOf(speeds), kEvaluationBatch)[rank];
}

bool ProgressTracker::Applies(const v1::Verdict& verdict) const {
  // A script that stops has left its loop, and cannot take the step with the others.
  return !evaluating() && !(plan_.steps_together() &&
                            std::ranges::any_of(verdict.contributions(), &v1::Contribution::stop));
}

bool ProgressTracker::Commit(const v1::Attempt& attempt, const v1::Verdict& verdict,
                             absl::Duration elapsed, absl::Time date,
                             const std::optional<EvaluationSums>& pooled) {
  const double seconds = absl::ToDoubleSeconds(elapsed);
  const bool evaluated = evaluating();
  const bool applied = Applies(verdict);
  // Under `fsdp`, the shards are gathered during an evaluation. If this evaluation did not gather
  // them, a checkpoint has to wait for another one.
  const bool at_hand = evaluated && (!plan_.sharded || WantsCheckpoint());
  const auto& parts = verdict.contributions();
  if (attempt.regroup() || std::ranges::any_of(parts, &v1::Contribution::leaving)) {
    state_.set_regrouping(plan_.sharded);
  }
  AddNamedFigures(plan_, attempt, verdict, /*late=*/true, state_);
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
  NoteHeals(attempt, progress);
  if (evaluated) checkpoint |= CommitEvaluation(attempt, verdict, pooled);
  state_.set_checkpoint_due(checkpoint && !at_hand);
  state_.set_seconds_since_checkpoint(
      checkpoint && at_hand ? 0 : state_.seconds_since_checkpoint() + seconds);
  if (evaluated) return checkpoint && at_hand;

  if (!state_.line_open()) {
    state_.add_lines()->set_train_loss(RunsUserCode(job()) ? NAN : 0);
    state_.clear_line_sums();
    state_.clear_worker_losses();
  }
  v1::RoundMetrics& line = *state_.mutable_lines()->rbegin();
  line.set_seconds(line.seconds() + seconds);
  progress.set_train_seconds(progress.train_seconds() + seconds);
  *line.mutable_time() = *progress.mutable_commit_time() = ToProto(date);
  const uint64_t epoch = EpochAt(counters());
  if (applied) CountSamples(attempt, verdict, line);
  progress.set_stopped(std::ranges::any_of(parts, &v1::Contribution::stop));
  EndRound(epoch, line);
  return false;
}

void ProgressTracker::CloseLine() {
  if (state_.line_open()) backlog_ += EntriesIn(*state_.lines().rbegin());
  state_.set_line_open(false);
}

void ProgressTracker::AddLateFigures(double loss_sum, const v1::MetricSum& gradient_norm,
                                     absl::Duration elapsed) {
  v1::MeshProgress& progress = *state_.mutable_progress();
  v1::RoundMetrics& line = *state_.mutable_lines()->rbegin();
  line.set_train_loss(line.train_loss() + loss_sum / static_cast<double>(line.samples()));
  line.mutable_updates(0)->set_train_loss(line.train_loss());
  progress.set_train_loss(line.train_loss());
  AddToMean(gradient_norm.sum(), gradient_norm.weight(),
            (*state_.mutable_line_sums())[kGradientNormMetric]);
  *line.mutable_train_metrics() = *progress.mutable_train_metrics() =
      FiguresOf({state_.line_sums().begin(), state_.line_sums().end()});
  line.set_seconds(line.seconds() + absl::ToDoubleSeconds(elapsed));
  progress.set_train_seconds(progress.train_seconds() + absl::ToDoubleSeconds(elapsed));
}

void ProgressTracker::CountSamples(const v1::Attempt& attempt, const v1::Verdict& verdict,
                                   v1::RoundMetrics& line) {
  v1::MeshProgress& progress = *state_.mutable_progress();
  const bool user_code = RunsUserCode(job());
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    v1::UpdateMetrics& update = UpdateOf(attempt.participants(rank).replica(), line);
    AddSamples(part, user_code, update);
    AddSamples(part, user_code, line);
    update.set_bytes_sent(update.bytes_sent() + part.bytes_sent());
    progress.set_samples(progress.samples() + part.samples());
    progress.set_bytes_sent(progress.bytes_sent() + part.bytes_sent());
  }
  if (!user_code) progress.set_train_loss(line.train_loss());
  AddNamedFigures(plan_, attempt, verdict, /*late=*/false, state_);
  if (plan_.joined_batch_shrinks && std::cmp_less(attempt.dealt_size(), job().workers().count()))
    progress.set_short_steps(progress.short_steps() + 1);
  // The deal depends on the speeds, so CreditWorkers may change them only afterwards.
  IsLocal(job()) ? NoteOmissions(attempt, line) : Advance(attempt, line);
  CreditWorkers(plan_, attempt, verdict, state_);
}

void ProgressTracker::EndRound(uint64_t epoch_before, v1::RoundMetrics& line) {
  v1::MeshProgress& progress = *state_.mutable_progress();
  const uint64_t round = progress.round() + 1;
  progress.set_round(round);
  line.set_round(round);
  const bool steps = plan_.steps_together();
  const bool epoch_ended = EpochAt(counters()) > epoch_before;
  const uint32_t every = job().evaluation().every_rounds();
  const bool evaluate =
      finished() || (steps && every == 1 ? epoch_ended : IsMultiple(round, every));
  state_.set_evaluation_due(evaluate && data_.test_samples() > 0);
  progress.set_evaluation_due(state_.evaluation_due());
  if (finished() || IsMultiple(round, job().checkpoint().every_rounds())) {
    state_.set_checkpoint_due(true);
  }
  const v1::Logging& logging = job().logging();
  const bool full =
      IsMultiple(round, logging.has_every_steps() ? logging.every_steps() : kStepsPerLine);
  state_.set_line_open(steps && !evaluating() && !epoch_ended && !full);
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
    RangeList& trained = plan_.steps_together() ? *line.mutable_ranges() : *update.mutable_ranges();
    for (const v1::SampleRange& range : share) AppendRange(range, trained);
  }
  *state_.mutable_progress()->mutable_position() = std::move(deal.next);
}

void ProgressTracker::NoteOmissions(const v1::Attempt& attempt, v1::RoundMetrics& line) {
  const auto count = static_cast<int>(job().workers().count());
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

bool ProgressTracker::CommitEvaluation(const v1::Attempt& attempt, const v1::Verdict& verdict,
                                       const std::optional<EvaluationSums>& pooled) {
  // An evaluation that was cut short for a pause does not count, and is still due.
  if (std::ranges::any_of(verdict.contributions(), &v1::Contribution::pausing)) return false;
  v1::RoundMetrics already_stored;
  v1::RoundMetrics& line =
      state_.lines().empty() ? already_stored : *state_.mutable_lines()->rbegin();
  EvaluationSums sums = pooled.value_or(EvaluationSums());
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    const v1::Replica& replica = attempt.participants(rank).replica();
    (*line.mutable_digests())[replica.worker()] = part.digest();
    if (!pooled) sums.Add(plan_, replica.slot(), replica.worker(), ScoreOf(part));
  }
  state_.set_evaluation_due(false);
  v1::MeshProgress& progress = *state_.mutable_progress();
  progress.clear_evaluation_due();
  if (sums.empty()) return false;
  *line.mutable_eval() = *progress.mutable_eval() = ResultOf(plan_, sums, progress.round());
  if (!JudgeEvaluation(progress)) return IsOutOfPatience(job(), progress);
  *progress.mutable_best_eval() = progress.eval();
  progress.mutable_best_eval()->clear_clients();
  return true;
}

}  // namespace regatta
