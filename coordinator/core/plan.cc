#include "coordinator/core/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/time.h"
#include "common/job/agreement.h"
#include "common/job/deal.h"
#include "common/job/traits.h"
#include "coordinator/core/balanced_stage.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/fixed_stage.h"
#include "coordinator/core/mesh_ledger.h"
#include "coordinator/core/mesh_stage.h"

namespace regatta {
namespace {

using Pieces = std::vector<FixedStage::Piece>;

FixedStage::Rules RulesForShards(const v1::JobSpec& spec, size_t quota) {
  return {.bound = HasOwners(spec),
          .quota = quota,
          .needed =
              HasOwners(spec) ? std::min<size_t>(quota, spec.workers().min()) : UpdatesNeeded(spec),
          .deadline = FromProto(spec.timeouts().round()),
          .in_turn = SeatsOf(spec) < spec.workers().count()};
}

std::unique_ptr<Stage> EveryPieceOf(Pieces pieces) {
  const FixedStage::Rules rules{.quota = pieces.size(), .needed = pieces.size()};
  return std::make_unique<FixedStage>(std::move(pieces), rules);
}

std::unique_ptr<Stage> PlanBalanced(const v1::JobSpec& spec, const Progress& progress,
                                    v1::Task task, uint64_t generation) {
  const RoundWork work = WorkPerRound(spec);
  const uint64_t per_round = work.epochs * progress.data().train_samples() +
                             work.steps * spec.batch_size() * spec.workers().count();
  const v1::SampleRange samples =
      MakeRange(progress.round() * per_round, (progress.round() + 1) * per_round);
  // Leases are not stored, so a share means nothing to another generation.
  absl::StrAppend(task.mutable_train()->mutable_resume_key(), "/", generation);
  *task.mutable_train()->mutable_span() = samples;
  return std::make_unique<BalancedStage>(std::move(task), samples, spec.batch_size());
}

// Those of the ready members, or all the shards if each member trains several.
std::vector<uint32_t> ShardsToDealAmong(const v1::JobSpec& spec, const Crew& crew) {
  std::vector<uint32_t> shards;
  if (SeatsOf(spec) < spec.workers().count()) {
    shards.resize(spec.workers().count());
    std::iota(shards.begin(), shards.end(), 0);
    return shards;
  }
  for (const auto& [slot, member] : crew.members()) {
    if (member.ready()) shards.push_back(slot);
  }
  return shards;
}

// An even deal, no part of which is ever omitted.
std::unique_ptr<Stage> PlanDealt(const v1::JobSpec& spec, const Progress& progress,
                                 const v1::Task& task, const Crew& crew) {
  const std::vector<uint32_t> shards = ShardsToDealAmong(spec, crew);
  const Deal deal = DealRound(spec, progress.data().train_samples(), progress.position(),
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
  const FixedStage::Rules rules{.quota = pieces.size(),
                                .needed = pieces.size(),
                                .in_turn = SeatsOf(spec) < spec.workers().count(),
                                .stateful = IsScript(spec) && !ShardStateTravels(spec)};
  return std::make_unique<FixedStage>(std::move(pieces), rules);
}

}  // namespace

absl::StatusOr<v1::DataSummary> AgreeOnData(const internal::JobRecord& job, const Crew& crew) {
  Sites workers;
  for (const auto& [slot, member] : crew.members()) {
    workers.emplace_back(member.id, member.data.value_or(v1::DataSummary()));
  }
  return CombineData(job.spec(), workers, job.init_preprocess());
}

uint64_t NextRound(const v1::JobSpec& spec, const Progress& progress) {
  const uint64_t stride = spec.strategy().single().has_steps()
                              ? DivideRoundingUp(progress.data().train_samples(), spec.batch_size())
                              : 1;
  uint64_t next = std::min(progress.round() + stride, TotalRounds(spec));
  for (const uint64_t every :
       {spec.checkpoint().every_rounds(), spec.evaluation().every_rounds()}) {
    if (every > 1) next = std::min(next, (progress.round() / every + 1) * every);
  }
  return next;
}

std::unique_ptr<Stage> PlanInitialization() {
  Pieces pieces(1);
  pieces[0].task.mutable_initialize();
  return EveryPieceOf(std::move(pieces));
}

std::unique_ptr<Stage> PlanMesh(const Progress& progress, uint64_t term) {
  v1::Task task;
  task.set_model_digest(progress.digest());
  task.mutable_replicate()->set_term(term);
  *task.mutable_replicate()->mutable_checkpoint() = ToMeshProgress(progress);
  return std::make_unique<MeshStage>(std::move(task));
}

std::unique_ptr<Stage> PlanTraining(const v1::JobSpec& spec, const Progress& progress,
                                    uint64_t generation, const Crew& crew) {
  v1::Task task;
  task.set_model_digest(progress.digest());
  task.mutable_train()->set_from_round(progress.round());
  task.mutable_train()->set_round(NextRound(spec, progress));
  task.mutable_train()->set_resume_key(absl::StrCat(progress.round(), "/", progress.digest()));
  *task.mutable_train()->mutable_batch_schedulers() = progress.batch_schedulers();
  if (IsBalanced(spec)) return PlanBalanced(spec, progress, std::move(task), generation);
  if (SharesOneStream(spec)) return PlanDealt(spec, progress, task, crew);

  std::vector<uint32_t> shards(spec.workers().count());
  std::iota(shards.begin(), shards.end(), 0);
  const size_t quota = ShardsPerRound(spec);
  if (spec.strategy().has_fedavg() && spec.strategy().fedavg().fraction() < 1)
    Random(spec.seed(), Stream::kSelection, {progress.round()}).Shuffle(shards);
  // A local shard whose owner is absent gives way to the next one. A pooled shard never does.
  if (!IsLocal(spec)) shards.resize(quota);
  Pieces pieces;
  for (const uint32_t shard : shards) {
    v1::Task& own = pieces.emplace_back(task, shard).task;
    v1::Task::Train& train = *own.mutable_train();
    train.set_shard(shard);
    absl::StrAppend(train.mutable_resume_key(), "/", shard);
    if (IsPersonalized(spec)) NamePrivateStates(progress, shard, own);
    if (!own.private_states().empty())
      absl::StrAppend(train.mutable_resume_key(), "/", *own.private_states().rbegin());
  }
  return std::make_unique<FixedStage>(std::move(pieces), RulesForShards(spec, quota));
}

std::unique_ptr<Stage> PlanEvaluation(const v1::JobSpec& spec, const Progress& progress,
                                      const Crew& crew) {
  const uint64_t limit = EvaluationLimit(spec);
  Pieces pieces;
  const auto add = [&](uint32_t slot, uint64_t begin, uint64_t end) {
    v1::Task& task = pieces.emplace_back(v1::Task(), slot).task;
    task.set_model_digest(progress.digest());
    *task.mutable_evaluate()->mutable_range() = MakeRange(begin, end);
    task.mutable_evaluate()->set_round(progress.round());
    if (IsPersonalized(spec)) NamePrivateStates(progress, slot, task);
  };
  if (HasOwners(spec)) {
    for (uint32_t slot = 0; slot < spec.workers().count(); ++slot) add(slot, 0, limit);
    return std::make_unique<FixedStage>(std::move(pieces),
                                        RulesForShards(spec, spec.workers().count()));
  }

  // A member with no speed yet gets a share only if nobody has one.
  const auto weight = [&](const Member& m) { return m.ready() ? crew.Speed(m.id) + 1e-12 : 0; };
  double total = 0;
  for (const auto& [slot, member] : crew.members()) total += weight(member);
  const uint64_t samples = std::min(limit, progress.data().test_samples());
  const auto batches = static_cast<double>(DivideRoundingUp(samples, kEvaluationBatch));
  double so_far = 0;
  uint64_t begin = 0;
  for (const auto& [slot, member] : crew.members()) {
    so_far += weight(member);
    const uint64_t end =
        std::min<uint64_t>(samples, std::llround(batches * so_far / total) * kEvaluationBatch);
    if (end > begin) add(slot, std::exchange(begin, end), end);
  }
  return EveryPieceOf(std::move(pieces));
}

}  // namespace regatta
