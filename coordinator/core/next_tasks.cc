#include "coordinator/core/next_tasks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/time.h"
#include "common/job/agreement.h"
#include "common/job/deal.h"
#include "common/job/traits.h"
#include "coordinator/core/balanced_group.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/fixed_group.h"

namespace regatta {
namespace {

using Pieces = std::vector<FixedGroup::Piece>;

FixedGroup::Rules RulesForShards(const Plan& plan, size_t quota) {
  const v1::JobSpec& spec = plan.job();
  return {.bound = plan.has_owners,
          .quota = quota,
          .needed =
              plan.has_owners ? std::min<size_t>(quota, spec.workers().min()) : UpdatesNeeded(plan),
          .deadline = FromProto(spec.timeouts().round()),
          .in_turn = SeatsOf(spec) < spec.workers().count()};
}

std::unique_ptr<TaskGroup> EveryPieceOf(Pieces pieces) {
  const FixedGroup::Rules rules{.quota = pieces.size(), .needed = pieces.size()};
  return std::make_unique<FixedGroup>(std::move(pieces), rules);
}

std::unique_ptr<TaskGroup> BalancedTasks(const Plan& plan, const Progress& progress, v1::Task task,
                                         uint64_t generation) {
  const v1::JobSpec& spec = plan.job();
  const RoundWork work = plan.work;
  const uint64_t per_round = work.epochs * progress.data().train_samples() +
                             work.steps * spec.batch_size() * spec.workers().count();
  const v1::SampleRange samples =
      MakeRange(progress.round() * per_round, (progress.round() + 1) * per_round);
  // Leases are not stored, so a share means nothing to another generation.
  absl::StrAppend(task.mutable_train()->mutable_resume_key(), "/", generation);
  *task.mutable_train()->mutable_span() = samples;
  return std::make_unique<BalancedGroup>(std::move(task), samples, spec.batch_size());
}

std::vector<uint32_t> AllShards(const v1::JobSpec& spec) {
  std::vector<uint32_t> shards(spec.workers().count());
  std::iota(shards.begin(), shards.end(), 0);
  return shards;
}

// The shards, in the order in which they are asked to train the round after `round`.
std::vector<uint32_t> DrawShards(const Plan& plan, uint64_t round) {
  std::vector<uint32_t> shards = AllShards(plan.job());
  if (plan.draws_shards) Random(plan.job().seed(), Stream::kSelection, {round}).Shuffle(shards);
  return shards;
}

// What all of a round's tasks have in common.
v1::Task NextTraining(const Plan& plan, const Progress& progress) {
  v1::Task task;
  task.set_model_digest(progress.digest());
  task.mutable_train()->set_from_round(progress.round());
  task.mutable_train()->set_round(NextRound(plan, progress));
  task.mutable_train()->set_resume_key(absl::StrCat(progress.round(), "/", progress.digest()));
  *task.mutable_train()->mutable_batch_schedulers() = progress.batch_schedulers();
  return task;
}

// The shards of the ready members, or all the shards if each member trains several.
std::vector<uint32_t> ShardsToDealAmong(const v1::JobSpec& spec, const Roster& roster) {
  if (SeatsOf(spec) < spec.workers().count()) return AllShards(spec);
  std::vector<uint32_t> shards;
  for (const auto& [slot, member] : roster.members()) {
    if (member.ready()) shards.push_back(slot);
  }
  return shards;
}

// Tasks that split the round's samples evenly. The round waits for every one of them.
std::unique_ptr<TaskGroup> DealtTasks(const Plan& plan, const Progress& progress,
                                      const v1::Task& task, const Roster& roster) {
  const v1::JobSpec& spec = plan.job();
  const std::vector<uint32_t> shards = ShardsToDealAmong(spec, roster);
  const Deal deal = DealRound(plan, progress.data().train_samples(), progress.position(),
                              std::vector<double>(shards.size()));
  Pieces pieces;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (deal.shares[i].empty()) continue;
    v1::Task::Train& train = *pieces.emplace_back(task, shards[i]).task.mutable_train();
    train.set_shard(shards[i]);
    train.mutable_ranges()->Assign(deal.shares[i].begin(), deal.shares[i].end());
    *train.mutable_span() = MakeRange(progress.position().cursor(), deal.next.cursor());
    absl::StrAppend(train.mutable_resume_key(), "/", i, "/", shards.size());
  }
  const FixedGroup::Rules rules{.quota = pieces.size(),
                                .needed = pieces.size(),
                                .in_turn = SeatsOf(spec) < spec.workers().count(),
                                .stateful = IsScript(spec) && !plan.shard_state_travels};
  return std::make_unique<FixedGroup>(std::move(pieces), rules);
}

}  // namespace

absl::StatusOr<v1::DataSummary> AgreeOnData(const internal::JobRecord& job, const Roster& roster) {
  Sites workers;
  for (const auto& [slot, member] : roster.members()) {
    workers.emplace_back(member.id, member.data.value_or(v1::DataSummary()));
  }
  return CombineData(job.spec(), workers, job.init_preprocess());
}

uint64_t NextRound(const Plan& plan, const Progress& progress) {
  const v1::JobSpec& spec = plan.job();
  const uint64_t stride = plan.alone && plan.work.steps > 0
                              ? DivideRoundingUp(progress.data().train_samples(), spec.batch_size())
                              : 1;
  uint64_t next = std::min(progress.round() + stride, TotalRounds(plan));
  for (const uint64_t every :
       {spec.checkpoint().every_rounds(), spec.evaluation().every_rounds()}) {
    if (every > 1) next = std::min(next, (progress.round() / every + 1) * every);
  }
  if (const uint64_t every = spec.logging().every_steps(); every > 0)
    next = std::min(next, (progress.round() / every + 1) * every);
  return next;
}

std::unique_ptr<TaskGroup> InitializationTasks() {
  Pieces pieces(1);
  pieces[0].task.mutable_initialize();
  return EveryPieceOf(std::move(pieces));
}

std::unique_ptr<TaskGroup> TrainingTasks(const Plan& plan, const Progress& progress,
                                         uint64_t generation, const Roster& roster) {
  const v1::JobSpec& spec = plan.job();
  v1::Task task = NextTraining(plan, progress);
  if (IsBalanced(spec)) return BalancedTasks(plan, progress, std::move(task), generation);
  if (plan.one_stream) return DealtTasks(plan, progress, task, roster);

  std::vector<uint32_t> shards = DrawShards(plan, progress.round());
  const size_t quota = plan.shards_per_round;
  // A local shard whose owner is absent gives way to the next one. A pooled shard never does.
  if (!IsLocal(spec)) shards.resize(quota);
  Pieces pieces;
  for (const uint32_t shard : shards) {
    v1::Task& own = pieces.emplace_back(task, shard).task;
    v1::Task::Train& train = *own.mutable_train();
    train.set_shard(shard);
    absl::StrAppend(train.mutable_resume_key(), "/", shard);
    if (plan.personalized()) NamePrivateStates(progress, shard, own);
    if (!own.private_states().empty())
      absl::StrAppend(train.mutable_resume_key(), "/", *own.private_states().rbegin());
  }
  return std::make_unique<FixedGroup>(std::move(pieces), RulesForShards(plan, quota));
}

std::unique_ptr<TaskGroup> EvaluationTasks(const Plan& plan, const Progress& progress,
                                           const Roster& roster) {
  const v1::JobSpec& spec = plan.job();
  const uint64_t limit = EvaluationLimit(spec);
  const bool by_shard = progress.data().evaluates_by_shard();
  Pieces pieces;
  const auto add = [&](uint32_t slot, uint64_t begin, uint64_t end) {
    v1::Task& task = pieces.emplace_back(v1::Task(), slot).task;
    task.set_model_digest(progress.digest());
    *task.mutable_evaluate()->mutable_range() = MakeRange(begin, end);
    task.mutable_evaluate()->set_round(progress.round());
    if (by_shard) task.mutable_evaluate()->set_shard(slot);
    if (plan.personalized()) NamePrivateStates(progress, slot, task);
  };
  if (plan.has_owners || by_shard) {
    for (uint32_t slot = 0; slot < spec.workers().count(); ++slot)
      add(slot, 0, by_shard ? 0 : limit);
    return std::make_unique<FixedGroup>(std::move(pieces),
                                        RulesForShards(plan, spec.workers().count()));
  }

  // A member with no speed yet gets a share only if nobody has one.
  const auto weight = [&](const Member& m) { return m.ready() ? roster.Speed(m.id) + 1e-12 : 0; };
  double total = 0;
  for (const auto& [slot, member] : roster.members()) total += weight(member);
  const uint64_t samples = std::min(limit, progress.data().test_samples());
  const auto batches = static_cast<double>(DivideRoundingUp(samples, kEvaluationBatch));
  double so_far = 0;
  uint64_t begin = 0;
  for (const auto& [slot, member] : roster.members()) {
    so_far += weight(member);
    const uint64_t end =
        std::min<uint64_t>(samples, std::llround(batches * so_far / total) * kEvaluationBatch);
    if (end > begin) add(slot, std::exchange(begin, end), end);
  }
  return EveryPieceOf(std::move(pieces));
}

std::unique_ptr<MaskedGroup> MaskedTraining(const Plan& plan, const std::string& job_id,
                                            const Progress& progress) {
  return std::make_unique<MaskedGroup>(plan, job_id, NextTraining(plan, progress),
                                       DrawShards(plan, progress.round()));
}

std::unique_ptr<MaskedGroup> MaskedEvaluation(const Plan& plan, const std::string& job_id,
                                              const Progress& progress) {
  const bool by_shard = progress.data().evaluates_by_shard();
  v1::Task task;
  task.set_model_digest(progress.digest());
  task.mutable_evaluate()->set_round(progress.round());
  *task.mutable_evaluate()->mutable_range() =
      MakeRange(0, by_shard ? 0 : EvaluationLimit(plan.job()));
  if (by_shard) task.mutable_evaluate()->set_shard(0);
  return std::make_unique<MaskedGroup>(plan, job_id, std::move(task), AllShards(plan.job()));
}

std::unique_ptr<MaskedGroup> MaskedStatistics(const Plan& plan, const std::string& job_id) {
  v1::Task task;
  task.mutable_describe()->set_summed(true);
  return std::make_unique<MaskedGroup>(plan, job_id, std::move(task), AllShards(plan.job()));
}

}  // namespace regatta
