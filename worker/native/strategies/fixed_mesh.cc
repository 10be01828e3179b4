#include "worker/native/strategies/fixed_mesh.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "worker/native/collectives/messages.h"
#include "worker/native/training/state.h"

namespace regatta {

FixedMesh::FixedMesh(const v1::JobSpec& spec, const Dataset& data, ReplicaState& state,
                     Group& group, double duty_cycle)
    : sharded_(IsSharded(spec)),
      data_(data),
      state_(state),
      group_(group),
      control_{duty_cycle,
               [](double /*progress*/, absl::Duration rest) {
                 absl::SleepFor(rest);
                 return absl::OkStatus();
               }},
      source_(spec, data.train, IsLocal(spec) ? group.rank() : 0) {
  for (int rank = 0; rank < group.size(); ++rank) {
    v1::Replica& replica = *attempt_.add_participants()->mutable_replica();
    replica.set_worker(absl::StrCat("rank-", rank));
    replica.set_slot(rank);
    attempt_.add_dealt(replica.worker());
  }
}

absl::StatusOr<std::optional<v1::Contribution>> FixedMesh::TrainShare(
    const std::function<bool()>& drop) {
  MeshStrategy& strategy = state_.strategy();
  const BatchPlan share = state_.PlanShare(attempt_, attempt_.dealt(group_.rank()), source_);
  bool dropped = false;
  const BatchPlan until_dropped = [&] {
    dropped = strategy.TrainsAlone() && drop();
    return dropped ? std::nullopt : share();
  };
  v1::Contribution work;
  RETURN_IF_ERROR(state_.Train(source_, until_dropped, control_, group_, work));
  if (strategy.TrainsAlone()) {
    ASSIGN_OR_RETURN(const int64_t any_dropped, Largest(dropped ? 1 : 0, group_));
    if (any_dropped != 0) return std::nullopt;
  }
  RETURN_IF_ERROR(strategy.Exchange(work.samples(), group_));
  work.set_bytes_sent(group_.TakeBytesSent());
  return work;
}

absl::StatusOr<bool> FixedMesh::HealDiverged(const v1::Verdict& verdict) {
  const auto differs = [&](const v1::Contribution& part) {
    return part.digest() != verdict.contributions(0).digest();
  };
  if (std::ranges::none_of(verdict.contributions(), differs)) return false;
  if (sharded_) return absl::DataLossError("the ranks' buffers differ");
  // Ranks keep in step, so only their tensors can differ.
  const State first = CopyToHost(state_.strategy().Committed());
  for (const NamedTensor& tensor : first) group_.Broadcast(tensor.value);
  RETURN_IF_ERROR(group_.Await());
  if (differs(verdict.contributions(group_.rank())))
    RETURN_IF_ERROR(state_.Load(BundleOf(first), state_.course()->state(), group_));
  return true;
}

absl::StatusOr<FixedMesh::Outcome> FixedMesh::Advance(const std::function<bool()>& stopping,
                                                      bool droppable) {
  const absl::Time start = MonotonicNow();
  const absl::Duration waited = group_.Waited();
  const bool review = state_.course()->reviewing();
  std::optional<v1::Contribution> own;
  group_.TakeBytesSent();
  if (review) {
    bool cut = false;
    LoopControl until_stopped = control_;
    until_stopped.cut_short = [&] { return cut = stopping(); };
    ASSIGN_OR_RETURN(v1::Contribution part,
                     state_.Review(attempt_, data_.test, until_stopped, group_));
    part.set_pausing(cut);
    own = std::move(part);
  } else {
    ASSIGN_OR_RETURN(own, TrainShare([&] { return droppable && stopping(); }));
  }
  if (!own) return Outcome{.stop = true};
  own->set_wants_checkpoint(state_.course()->CheckpointIsLate());
  own->set_leaving(stopping());
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   FromAllRanks(own->SerializeAsString(), group_));

  Outcome outcome;
  v1::Verdict verdict;
  for (const std::string& bytes : all) {
    v1::Contribution& part = *verdict.add_contributions();
    if (!part.ParseFromString(bytes))
      return absl::DataLossError("a rank's figures arrived damaged");
    outcome.stop |= part.leaving();
    // The caller stores the state, and the course goes on from there in the next launch.
    part.clear_leaving();
  }
  ASSIGN_OR_RETURN(const bool healed, HealDiverged(verdict));
  if (healed) return outcome;
  verdict.mutable_version()->set_generation(1);
  verdict.mutable_version()->set_commits(state_.course()->progress().version().commits() + 1);
  ASSIGN_OR_RETURN(outcome.checkpoint, state_.Commit(attempt_, verdict, MonotonicNow() - start));
  if (!review) outcome.elapsed = MonotonicNow() - start;
  outcome.waited = group_.Waited() - waited;
  return outcome;
}

}  // namespace regatta
