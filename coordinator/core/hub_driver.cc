#include "coordinator/core/hub_driver.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/job/privacy_budget.h"
#include "common/job/readings.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/finish_group.h"
#include "coordinator/core/ledger.h"
#include "coordinator/core/next_tasks.h"
#include "coordinator/core/pool_group.h"

namespace regatta {

// Nothing here acts on the lighthouse's quorum, so it is enough that the members have heard of this
// generation.
bool HubDriver::Quorate(const v1::Quorum& /*quorum*/, uint32_t least) const {
  const auto current = [this](const auto& entry) {
    return entry.second.claimed_generation == journal_.generation();
  };
  return std::cmp_greater_equal(std::ranges::count_if(roster_.members(), current), least);
}

absl::Status HubDriver::Advance(const Moment& moment) {
  const absl::Time now = moment.now;
  const auto assign = [&](Member& member, const v1::Task& task) {
    dispatcher_.Assign(member, task, now);
  };
  const std::optional<Progress>& progress = journal_.progress();
  while (!journal_.storing()) {
    if (group_ == nullptr && !moment.may_begin) break;
    if (group_ == nullptr && progress && IsOutOfBudget()) return EndForBudget(*progress);
    if (group_ == nullptr) Open(now);
    // Pooling and finishing need only one worker, and a masked sum needs only its threshold of
    // sites, so these go on without a quorum.
    if (moment.quorate || unpooled_ || journal_.finishing() ||
        (masked_ != nullptr && masked_->summing())) {
      group_->Deal(roster_, assign, now);
    } else {
      patience_from_ = now;
    }
    if (group_->Stuck()) {
      if (masked_ != nullptr)
        journal_.Note("retrying", "", "too few sites finished a masked sum, so it starts again");
      unpooled_.reset();
      DropGroup();
    } else if (progress && masked_ != nullptr && masked_->awaits_budget()) {
      PayForRound(*progress);
      masked_->OnBudgetStored();
    } else if (group_->Whole() ||
               (moment.quorate && group_->MayOmitRest(roster_, now - patience_from_))) {
      RETURN_IF_ERROR(Close(now));
    } else {
      break;
    }
  }
  return absl::OkStatus();
}

void HubDriver::Abandon() {
  group_.reset();
  masked_ = nullptr;
  unpaid_.reset();
  unscored_.reset();
  unpooled_.reset();
}

std::string_view HubDriver::Phase() const {
  const std::optional<Progress>& progress = journal_.progress();
  if (group_ == nullptr || !progress) return "loading";
  if (unscored_) return "scoring";
  if (journal_.finishing()) return "finishing";
  return progress->evaluation_due() ? "evaluating" : "training";
}

uint64_t HubDriver::RoomNeeded(uint64_t refused_bytes) const {
  // What a script writes for the results is stored as it arrives.
  if (journal_.finishing()) return refused_bytes;
  // There must be room for each worker's upload and for the merged model. An outer optimiser adds
  // up to three times the model's size in state.
  const std::optional<Progress>& progress = journal_.progress();
  const uint64_t file_bytes = std::max(refused_bytes, progress ? progress->file_bytes() : 0);
  const uint64_t merged = plan_.outer_optimizer ? 4 : 1;
  // A personalized round is as large as all its uploads together.
  const uint64_t uploads = plan_.personalized() ? 1 : plan_.shards_per_round;
  // A round's file has the states of all a script's shards, and an upload only one of them.
  const uint64_t upload_bytes =
      plan_.hub_keeps_shard_states && refused_bytes > 0 ? refused_bytes : file_bytes;
  return uploads * upload_bytes + merged * file_bytes;
}

void HubDriver::Open(absl::Time now) {
  opened_ = patience_from_ = now;
  const std::optional<Progress>& progress = journal_.progress();
  const v1::JobSpec& job = plan_.job();
  const std::string& id = journal_.record().id();
  const std::optional<v1::DataSummary>& data = journal_.data();
  if (!progress && data && data->statistics_withheld() && !job.privacy().has_differential()) {
    OpenMasked(MaskedStatistics(plan_, id));
  } else if (!progress) {
    group_ = InitializationTasks();
  } else if (progress->evaluation_due() && HidesData(job)) {
    OpenMasked(MaskedEvaluation(plan_, id, *progress));
  } else if (progress->evaluation_due()) {
    group_ = EvaluationTasks(plan_, *progress, roster_);
  } else if (journal_.finishing()) {
    group_ = std::make_unique<FinishGroup>(job, *progress);
  } else {
    if (job.privacy().has_differential()) unpaid_ = journal_.record().private_rounds() + 1;
    if (IsMasked(job)) return OpenMasked(MaskedTraining(plan_, id, *progress));
    group_ = TrainingTasks(plan_, *progress, journal_.generation(), roster_);
  }
}

void HubDriver::OpenMasked(std::unique_ptr<MaskedGroup> group) {
  masked_ = group.get();
  group_ = std::move(group);
}

bool HubDriver::IsOutOfBudget() const {
  const std::optional<Progress>& progress = journal_.progress();
  return progress && !progress->evaluation_due() && !EndsHere(plan_.job(), *progress) &&
         !journal_.finishing() &&
         !AffordsRounds(plan_.job(), journal_.record().private_rounds() + 1);
}

absl::Status HubDriver::EndForBudget(Progress progress) {
  if (progress.round() == 0) {
    return absl::FailedPreconditionError(
        "rounds that were interrupted or lost have spent all of privacy.differential.max_epsilon.");
  }
  progress.set_stopped(true);
  progress.set_evaluation_due(progress.data().test_samples() > 0 &&
                              progress.eval().round() != progress.round());
  journal_.Store(SaveEvaluation{AsLastRound(plan_, std::move(progress)),
                                plan_.job().checkpoint().keep(), /*fresh=*/false});
  return absl::OkStatus();
}

void HubDriver::PayForRound(const Progress& progress) {
  JobRecord& record = journal_.record();
  record.set_private_rounds(std::max(record.private_rounds(), unpaid_.value_or(0)));
  unpaid_.reset();
  journal_.Store(SpendBudget{record, progress});
}

absl::Status HubDriver::Close(absl::Time now) {
  const std::optional<Progress>& progress = journal_.progress();
  if (!progress && masked_ != nullptr) return CloseStatistics();
  if (progress && progress->evaluation_due()) return CloseEvaluation(*progress);
  if (progress && journal_.finishing()) {
    CloseFinish(*progress);
  } else if (progress && unpaid_) {
    PayForRound(*progress);
  } else {
    return CloseTraining(now);
  }
  return absl::OkStatus();
}

absl::Status HubDriver::CloseStatistics() {
  const MaskedSum* sum = masked_->opened();
  if (sum == nullptr) return absl::FailedPreconditionError("too few sites described their data.");
  v1::DataSummary data = journal_.data().value_or(v1::DataSummary());
  ApplySummands(sum->total(), /*keep_table=*/!journal_.record().init_preprocess().empty(), data);
  journal_.set_data(std::move(data));
  DropGroup();
  return absl::OkStatus();
}

absl::Status HubDriver::CloseTraining(absl::Time now) {
  Commit commit = CommitOfGroup(now);
  if (masked_ != nullptr && masked_->opened() == nullptr && !commit.progress.stopped()) {
    return absl::FailedPreconditionError(
        "fewer sites trained on any samples than the threshold of privacy.secure_aggregation.");
  }
  DropGroup();
  if (commit.scores.empty() && NeedsScoring(commit)) {
    group_ = ScoringTasks(unscored_.emplace(std::move(commit)));
    patience_from_ = now;
  } else {
    journal_.Store(std::move(commit));
  }
  return absl::OkStatus();
}

Commit HubDriver::CommitOfGroup(absl::Time now) {
  if (std::optional<Commit> scored = std::exchange(unscored_, std::nullopt)) {
    AddScores(group_->Outcomes(), *scored);
    return *std::move(scored);
  }
  const std::optional<Progress>& base = journal_.progress();
  const MaskedSum* sum = masked_ == nullptr ? nullptr : masked_->opened();
  const v1::TaskResult total = sum == nullptr ? v1::TaskResult() : ResultOfSummands(sum->total());
  Commit commit =
      base ? CommitOfTraining(plan_, *base, *group_, roster_, now - opened_,
                              now - journal_.last_checkpoint(), sum == nullptr ? nullptr : &total)
           : CommitOfInitialization(plan_, journal_.data().value_or(v1::DataSummary()), *group_);
  roster_.NameShards(commit.progress);
  if (sum == nullptr) return commit;
  NoteUnshared(*sum);
  commit.opening.masks = sum->masks();
  // With noise the divisor is fixed, whichever sites are missing.
  if (const auto shares = sum->total().find(kShareSummand);
      shares != sum->total().end() && !shares->second.empty())
    commit.opening.shares = static_cast<double>(shares->second[0]);
  return commit;
}

void HubDriver::NoteUnshared(const MaskedSum& sum) {
  if (sum.unshared().empty() || std::exchange(told_of_unshared_, true)) return;
  journal_.Note("withheld", "", "only some sites have the figures " + ListSome(sum.unshared()));
}

EvaluationSums HubDriver::SumMaskedEvaluation(std::vector<Outcome>& outcomes) {
  EvaluationSums sums;
  const MaskedSum* sum = masked_->opened();
  if (sum == nullptr) {
    journal_.Note("withheld", "", "fewer sites have enough test samples than the threshold");
    return sums;
  }
  NoteUnshared(*sum);
  if (masked_->withholds_counts()) {
    journal_.Note("withheld", "",
                  "a site missed the evaluation, so figures that count labels are left out");
  }
  const v1::TaskResult total = ResultOfSummands(sum->total());
  sums.AddTotal(plan_.job(), total);
  // Any site that took part in the sum can compute metrics from the counts, so each may get the
  // PoolGroup's task.
  for (Outcome& outcome : outcomes) {
    if (outcome.result.sum().has_keys()) outcome.result = total;
  }
  return sums;
}

absl::Status HubDriver::CloseEvaluation(const Progress& progress) {
  std::vector<Outcome> outcomes = group_->Outcomes();
  std::optional<EvaluationSums> sums = std::exchange(unpooled_, std::nullopt);
  if (sums) {
    for (auto& [name, sum] : sums->metrics) {
      if (!IsMean(sum) && !sum.has_figure())
        sum.set_figure(outcomes[0].result.metrics().at(name).figure());
    }
  } else {
    sums = masked_ != nullptr ? SumMaskedEvaluation(outcomes) : SumEvaluation(plan_, outcomes);
  }
  DropGroup();
  RETURN_IF_ERROR(sums->fit);
  group_ = PoolGroup::For(progress, sums->metrics, outcomes, roster_);
  if (group_ != nullptr) {
    unpooled_ = std::move(sums);
  } else {
    journal_.Store(
        SaveEvaluation{WithEvaluation(plan_, progress, *sums), plan_.job().checkpoint().keep()});
  }
  return absl::OkStatus();
}

void HubDriver::CloseFinish(const Progress& progress) {
  const Outcome main = group_->Outcomes()[0];
  SaveOutputs save{progress, main.upload};
  save.progress.clear_outputs_sender();
  if (main.upload) save.progress.set_outputs_sender(main.incarnation);
  for (const uint32_t slot : group_->Omitted()) {
    journal_.Note("left", roster_.owners()[slot],
                  "the site was away, so its script has not run to its end");
  }
  save.progress.set_finish_due(false);
  journal_.Store(std::move(save));
  DropGroup();
}

void HubDriver::DropGroup() {
  group_.reset();
  masked_ = nullptr;
  unpaid_.reset();
  for (auto& [slot, member] : roster_.members()) {
    if (member.holds_piece()) member.task.reset();
  }
}

}  // namespace regatta
