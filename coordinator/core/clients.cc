#include "coordinator/core/clients.h"

#include <algorithm>

#include "common/base/time.h"
#include "common/job/adapters.h"
#include "common/tensor/stream.h"
#include "coordinator/aggregation/trust.h"
#include "coordinator/core/fixed_group.h"

namespace regatta {
namespace {

const v1::Trust& RuleOf(const v1::JobSpec& spec) { return spec.strategy().personalized().trust(); }

bool IsPlausible(const v1::Prediction& prediction) {
  return prediction.labels_size() <= kPredictedLabels &&
         prediction.labels_size() == prediction.probabilities_size() &&
         std::ranges::is_sorted(prediction.labels()) &&
         std::ranges::all_of(prediction.probabilities(), [](float p) { return p >= 0 && p <= 1; });
}

// Whether all of a script's shards go on from the state of the lowest.
bool HasOneState(const Plan& plan) {
  return IsBalanced(plan.job()) && plan.exchange == Exchange::kWeights;
}

// Appends a state's name, and drops names that no stored round needs. Each kept checkpoint needs
// one state, and the latest round needs another.
void AddState(uint32_t name, uint32_t kept_checkpoints, internal::ClientStates& states) {
  auto& names = *states.mutable_names();
  if (!names.empty() && !states.checkpointed()) names.RemoveLast();
  if (std::cmp_greater(names.size(), kept_checkpoints)) names.erase(names.begin());
  names.Add(name);
  states.set_checkpointed(false);
}

}  // namespace

void NamePrivateStates(const Progress& progress, uint32_t client, v1::Task& task) {
  if (std::cmp_greater_equal(client, progress.clients_size())) return;
  const internal::ClientStates& states = progress.clients(static_cast<int>(client));
  if (states.has_best()) task.set_best_private_state(states.best());
  if (states.has_best() && std::ranges::count(states.names(), states.best()) == 0)
    task.add_private_states(states.best());
  task.mutable_private_states()->MergeFrom(states.names());
}

std::optional<uint32_t> StateHolder(const Plan& plan, const Progress& progress,
                                    const v1::Task& task, uint32_t slot) {
  if (!IsScript(plan.job()) || plan.mesh || task.has_describe() || task.has_initialize())
    return std::nullopt;
  if (HasOneState(plan)) return 0;
  if (task.evaluate().has_shard()) return task.evaluate().shard();
  const uint32_t own = task.has_train() ? task.train().shard() : slot;
  const auto& trained = progress.trained_shards();
  const bool goes_on =
      task.has_train() && (plan.sync_every == 0 || std::ranges::binary_search(trained, own));
  return IsLocal(plan.job()) || trained.empty() || goes_on ? own : trained[0];
}

void AddShardStates(const Plan& plan, const std::vector<Outcome>& trained, Commit& commit) {
  if (!commit.updates.empty()) commit.progress.clear_trained_shards();
  for (const Update& update : commit.updates) commit.progress.add_trained_shards(update.shard);
  std::ranges::sort(*commit.progress.mutable_trained_shards());
  auto& shards = *commit.progress.mutable_clients();
  const bool one_for_all = HasOneState(plan);
  for (size_t next = 0; const Outcome& outcome : trained) {
    if (!outcome.upload) continue;
    const uint32_t holder = one_for_all ? 0 : outcome.shard;
    const auto index = static_cast<int>(holder);
    const uint32_t name = outcome.result.private_state();
    if (name != 0 || (index < shards.size() && !shards[index].names().empty())) {
      while (shards.size() <= index) shards.Add();
      AddState(name, commit.spec.checkpoint().keep(), shards[index]);
    }
    if (plan.hub_keeps_shard_states) commit.updates[next++].state_of = holder;
    if (one_for_all) break;
  }
  for (internal::ClientStates& states : shards) {
    if (IsCheckpoint(commit.progress) && !states.names().empty()) states.set_checkpointed(true);
  }
}

void MarkBest(const Progress& best, Progress& progress) {
  *progress.mutable_best_eval() = best.eval();
  progress.mutable_best_eval()->clear_clients();
  for (int i = 0; i < std::min(best.clients_size(), progress.clients_size()); ++i) {
    const auto& names = best.clients(i).names();
    if (!names.empty()) progress.mutable_clients(i)->set_best(*names.rbegin());
  }
}

std::optional<v1::JobRelease> ReleaseOf(const Plan& plan, const Progress& last,
                                        const std::string& worker) {
  v1::JobRelease release;
  if (last.has_outputs_sender()) release.set_outputs_sender(last.outputs_sender());
  const auto client =
      static_cast<int>(std::ranges::find(last.owners(), worker) - last.owners().begin());
  if (plan.personalized() && client == last.owners_size()) return std::nullopt;
  // Without these the job could not be extended. Any worker may have those of a pooled shard.
  for (int shard = 0; shard < last.clients_size() && !plan.shard_state_travels; ++shard) {
    const auto& names = last.clients(shard).names();
    if (!names.empty() && (!plan.has_owners || shard == client))
      release.add_kept_states(*names.rbegin());
  }
  if (IsScript(plan.job()) || client >= last.clients_size() ||
      last.clients(client).names().empty() || !KeepsTensorsBack(plan.job(), client)) {
    release.set_everything(true);
    return release;
  }
  const internal::ClientStates& states = last.clients(client);
  release.set_last_private_state(*states.names().rbegin());
  if (states.has_best()) release.set_best_private_state(states.best());
  return release;
}

absl::Status CheckScores(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result) {
  const bool losses_fit =
      result.losses().empty() || result.losses_size() == task.score().clients_size();
  const uint64_t most = uint64_t{RuleOf(spec).predictions().batches()} * spec.batch_size();
  if (losses_fit && std::cmp_less_equal(result.predictions_size(), most) &&
      std::ranges::all_of(result.predictions(), IsPlausible))
    return absl::OkStatus();
  return Refusal(Rejection::kInvalid, "its scores or predictions are impossible.");
}

void AddClients(const std::vector<Outcome>& trained, Commit& commit) {
  const uint32_t count = commit.spec.workers().count();
  auto& clients = *commit.progress.mutable_clients();
  while (std::cmp_less(clients.size(), count)) clients.Add();
  std::vector<const Predictions*> predictions(count);
  for (const Outcome& outcome : trained) {
    if (!outcome.upload) continue;
    AddState(outcome.result.private_state(), commit.spec.checkpoint().keep(),
             clients[static_cast<int>(outcome.shard)]);
    predictions[outcome.shard] = &outcome.result.predictions();
  }
  for (internal::ClientStates& states : clients)
    states.set_checkpointed(states.checkpointed() || IsCheckpoint(commit.progress));
  if (RuleOf(commit.spec).has_predictions()) commit.scores = PredictionScores(predictions);
}

bool NeedsScoring(const Commit& commit) {
  const v1::Trust& rule = RuleOf(commit.spec);
  return rule.has_validation() && commit.progress.round() >= rule.first_round() &&
         commit.updates.size() > 1;
}

std::unique_ptr<TaskGroup> ScoringTasks(const Commit& commit) {
  v1::Task task;
  task.mutable_score()->set_round(commit.progress.round());
  for (const Update& update : commit.updates) task.mutable_score()->add_clients(update.shard);
  std::vector<FixedGroup::Piece> pieces;
  for (const Update& update : commit.updates)
    NamePrivateStates(commit.progress, update.shard, pieces.emplace_back(task, update.shard).task);
  const FixedGroup::Rules rules{.bound = true,
                                .quota = pieces.size(),
                                .needed = 0,
                                .deadline = FromProto(commit.spec.timeouts().round())};
  return std::make_unique<FixedGroup>(std::move(pieces), rules);
}

void AddScores(const std::vector<Outcome>& scored, Commit& commit) {
  commit.scores = NoScores(commit.spec.workers().count());
  for (const Outcome& outcome : scored) {
    for (size_t j = 0; const double loss : outcome.result.losses()) {
      commit.scores[outcome.shard][commit.updates[j++].shard] =
          ScoreOfLoss(RuleOf(commit.spec).validation(), loss);
    }
  }
}

}  // namespace regatta
