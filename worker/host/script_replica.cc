#include "worker/host/script_replica.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "engine/hub/tensors.h"

namespace regatta {
namespace {

// How long the lighthouse has to notice a lost peer, which would explain an exception.
constexpr absl::Duration kDoubtTime = absl::Seconds(1);
constexpr StateParts kWholeState = {.model = true, .frozen = true, .inner = true};

internal::Load WithInnerState(bool inner) {
  internal::Load how;
  how.set_inner(inner);
  return how;
}

v1::Contribution ContributionOf(const internal::Done& done) {
  v1::Contribution work;
  work.set_samples(done.result().samples());
  work.set_weight(done.weight());
  work.set_busy_seconds(done.busy_seconds());
  work.set_bytes_sent(done.bytes_sent());
  work.set_stop(done.result().stop());
  work.set_precision(done.result().precision());
  *work.mutable_metrics() = done.result().metrics();
  return work;
}

absl::Status Write(const TensorSource& tensors, const Path& path) {
  return WriteTensors(tensors.layout, ChunksOf(tensors), path).status();
}

}  // namespace

ScriptReplica::ScriptReplica(Plan plan, ScriptLink& link, ScriptGroup& group, Hooks hooks)
    : plan_(std::move(plan)), link_(link), group_(group), hooks_(std::move(hooks)) {}

void ScriptReplica::Prepare(ScriptData& data, uint32_t shard, bool schedule_has_end) {
  data_ = &data;
  shard_ = IsLocal(plan_.job()) ? shard : 0;
  schedule_has_end_ = schedule_has_end;
}

absl::Status ScriptReplica::Step(MeshSession& session) {
  const ScriptShares shares{session, *data_, shard_, schedule_has_end_};
  if (session.tracker().evaluating()) return Evaluate(shares);
  digest_.reset();
  return plan_.steps_together() ? StepTogether(shares) : StepAlone(shares);
}

absl::Status ScriptReplica::StepTogether(const ScriptShares& shares) {
  // The script replies at the end of its backward pass, with the gradients summed.
  const auto vote = [&]() -> absl::StatusOr<Replica::Apply> {
    ASSIGN_OR_RETURN(const internal::Done done, Hand(shares));
    if (done.not_finite()) return NotFinite(/*own_fault=*/true);
    v1::Contribution work = ContributionOf(done);
    *work.mutable_late_metrics() = late_metrics_;
    return shares.session.Commit(std::move(work));
  };
  const absl::StatusOr<Replica::Apply> commit = vote();

  // The script now goes on to its optimiser's step, and undoes that step unless the attempt has
  // committed.
  internal::Request request;
  request.mutable_outcome()->set_committed(commit.ok());
  if (commit.ok()) request.mutable_outcome()->set_weight(commit->weight);
  const auto nested = [&](const internal::Call& call) {
    return call.has_doubt() ? Serve(shares, call) : std::nullopt;
  };
  ASSIGN_OR_RETURN(const internal::Done stepped, link_.Ask(std::move(request), nested));
  if (commit.ok()) late_metrics_ = stepped.result().metrics();
  return commit.status();
}

absl::Status ScriptReplica::StepAlone(const ScriptShares& shares) {
  MeshSession& session = shares.session;
  ASSIGN_OR_RETURN(const internal::Done done, Hand(shares));
  RETURN_IF_ERROR(session.AwaitSlowest());

  v1::Contribution work = ContributionOf(done);
  const auto samples = static_cast<double>(work.samples());
  ASSIGN_OR_RETURN(const TensorSource trained, ListState(link_, {.model = true}));
  group_.TakeBytesSent();
  ASSIGN_OR_RETURN(const double weight,
                   outer_->Exchange(trained,
                                    {work.samples(), shares.stream().epoch_size(),
                                     samples == 0 ? 0 : done.weight() / samples},
                                    group_));
  work.set_weight(weight);
  work.set_bytes_sent(group_.TakeBytesSent());

  ASSIGN_OR_RETURN(const Replica::Apply commit, session.Commit(std::move(work)));
  if (commit.weight > 0) RETURN_IF_ERROR(outer_->Apply(commit.weight, commit.round));
  ASSIGN_OR_RETURN(const TensorSource inner, ListState(link_, {.inner = true}));
  ASSIGN_OR_RETURN(inner_, ReadAll(inner));
  return LoadState(link_, Global({v1::TENSOR_ROLE_PARAMETER, v1::TENSOR_ROLE_BUFFER}),
                   WithInnerState(false));
}

absl::Status ScriptReplica::Evaluate(const ScriptShares& shares) {
  MeshSession& session = shares.session;
  const bool due = session.tracker().state().evaluation_due();
  v1::Contribution part;
  std::optional<EvaluationSums> pooled;
  if (due || !digest_) {
    ASSIGN_OR_RETURN(const internal::Done evaluated, Hand(shares));
    if (evaluated.not_finite()) return NotFinite(/*own_fault=*/true);
    part.set_pausing(cut_);
    digest_ = evaluated.digest();
    RETURN_IF_ERROR(session.BeginSync());
    if (due) {
      ASSIGN_OR_RETURN(pooled, Pool(session, evaluated.result()));
    }
  }
  part.set_digest(digest_.value_or(0));
  *part.mutable_late_metrics() = late_metrics_;
  RETURN_IF_ERROR(session.Commit(std::move(part), std::move(pooled)).status());
  late_metrics_.clear();
  return absl::OkStatus();
}

absl::StatusOr<EvaluationSums> ScriptReplica::Pool(MeshSession& session,
                                                   const v1::TaskResult& own) {
  if (const absl::Status fit = CheckMetrics(own); !fit.ok())
    return absl::FailedPreconditionError(fit.message());
  ASSIGN_OR_RETURN(const std::vector<v1::TaskResult> all, MessagesOfAllRanks(own, group_));
  EvaluationSums sums;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const v1::Replica& replica = session.attempt().participants(rank).replica();
    sums.Add(plan_, replica.slot(), replica.worker(), all[rank]);
  }
  RETURN_IF_ERROR(sums.fit);
  internal::Request request;
  auto& wanted = *request.mutable_pool()->mutable_sums();
  for (const auto& [name, sum] : sums.metrics) {
    if (!IsMean(sum) && !sum.has_figure()) wanted[name] = sum;
  }
  if (wanted.empty()) return sums;
  // Only a script that has returned such counts has the function that turns them into a metric.
  const auto pooler =
      std::ranges::max_element(all, {}, &v1::TaskResult::metrics_size) - all.begin();
  internal::Done made;
  if (pooler == group_.rank()) {
    ASSIGN_OR_RETURN(made, link_.Ask(std::move(request)));
  }
  ASSIGN_OR_RETURN(const std::vector<v1::TaskResult> figures,
                   MessagesOfAllRanks(made.result(), group_));
  for (const auto& [name, figure] : figures[pooler].metrics())
    sums.metrics[name].set_figure(figure.figure());
  return sums;
}

absl::StatusOr<internal::Done> ScriptReplica::Hand(const ScriptShares& shares) {
  internal::Request request;
  ASSIGN_OR_RETURN(*request.mutable_share(), shares.InHand());
  request.mutable_share()->set_main(hooks_.main());
  cut_ = false;
  return link_.Ask(std::move(request),
                   [&](const internal::Call& call) { return Serve(shares, call); });
}

absl::StatusOr<std::optional<ScriptLink::Reply>> ScriptReplica::Serve(const ScriptShares& shares,
                                                                      const internal::Call& call) {
  MeshSession& session = shares.session;
  ScriptLink::Reply reply;
  if (call.has_tick()) {
    hooks_.tick(call.tick());
    RETURN_IF_ERROR(session.CheckOpen());
    // Ranks with a sharded model make their passes together, so no rank can skip passes by itself.
    cut_ |= session.CutsShort() && !plan_.sharded;
    reply.answer.set_cut_short(cut_);
  } else if (call.has_forecast()) {
    *reply.answer.mutable_batches() = shares.Forecast();
  } else if (call.has_all_tests()) {
    *reply.answer.mutable_batches() = data_->TestBatches(0, kEvaluationBatch);
  } else if (call.has_doubt()) {
    for (const absl::Time end = MonotonicNow() + kDoubtTime;
         MonotonicNow() < end && !session.Placeless();) {
      absl::SleepFor(absl::Milliseconds(10));
    }
    if (session.Placeless()) return link_.Break(absl::CancelledError());
  } else {
    return std::nullopt;
  }
  return reply;
}

absl::Status ScriptReplica::JoinGroup(const Seat& seat, MeshSession& session) {
  return group_.Join(seat, "auto", [&session] { return session.KeepWaiting(); });
}

TensorSource ScriptReplica::Global(std::initializer_list<v1::TensorRole> roles) const {
  return WithRoles(InMemory(outer_->layout(), outer_->values()), roles);
}

absl::Status ScriptReplica::Give(const TensorSource& checkpoint, bool whole) {
  // Frozen tensors are the same in every script, unless each has only a shard of them.
  const bool frozen = plan_.sharded;
  const TensorSource model =
      WithRoles(checkpoint, {v1::TENSOR_ROLE_PARAMETER, v1::TENSOR_ROLE_BUFFER,
                             frozen ? v1::TENSOR_ROLE_FROZEN : v1::TENSOR_ROLE_UNSPECIFIED});
  if (const absl::Status same =
          CheckSameLayout(model.layout, frozen ? data_->layout() : data_->model());
      !same.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat(same.message(), " Give every worker the same model."));
  }
  if (whole) return LoadState(link_, model, WithInnerState(false));
  return LoadState(link_, Concatenated(model, WithRoles(checkpoint, {v1::TENSOR_ROLE_INNER_STATE})),
                   WithInnerState(true));
}

absl::Status ScriptReplica::Load(const TensorSource& tensors) {
  digest_.reset();
  late_metrics_.clear();
  if (plan_.steps_together()) return Give(tensors, /*whole=*/false);
  outer_.reset();
  outer_ = std::make_unique<OuterSteps>(plan_, data_->model());
  RETURN_IF_ERROR(outer_->Load(WithRoles(
      tensors, {v1::TENSOR_ROLE_PARAMETER, v1::TENSOR_ROLE_BUFFER, v1::TENSOR_ROLE_OUTER_STATE})));
  ASSIGN_OR_RETURN(inner_, ReadAll(WithRoles(tensors, {v1::TENSOR_ROLE_INNER_STATE})));
  return Rewind();
}

absl::Status ScriptReplica::Rewind() {
  if (plan_.steps_together()) return absl::OkStatus();
  return Give(Concatenated(InMemory(outer_->layout(), outer_->values()), inner_), /*whole=*/false);
}

absl::StatusOr<TensorSource> ScriptReplica::State(bool frozen) {
  if (plan_.steps_together())
    return ListState(link_, {.model = true, .frozen = frozen, .inner = true});
  ASSIGN_OR_RETURN(TensorSource constant,
                   frozen ? ListState(link_, {.frozen = true}) : TensorSource());
  return Concatenated(Concatenated(Global({v1::TENSOR_ROLE_PARAMETER, v1::TENSOR_ROLE_BUFFER}),
                                   std::move(constant)),
                      Concatenated(Global({v1::TENSOR_ROLE_OUTER_STATE}), inner_));
}

absl::StatusOr<TensorSource> ScriptReplica::Committed(Purpose purpose) {
  ASSIGN_OR_RETURN(TensorSource state, State(/*frozen=*/purpose == Purpose::kCheckpoint));
  if (plan_.steps_together() || purpose == Purpose::kHealing) return ReadAll(state);
  // The tensors are copied, because the next commit changes the global model in place.
  return ReadAll({state.layout, [&](size_t tensor) -> absl::StatusOr<HostBytes> {
                    ASSIGN_OR_RETURN(const HostBytes value, state.read(tensor));
                    return HostBytes::CopyOf(value.view());
                  }});
}

absl::Status ScriptReplica::Save(const Path& path) {
  if (path.empty()) return LendShards(link_, kWholeState);
  ASSIGN_OR_RETURN(const TensorSource state, State(/*frozen=*/true));
  return Write(state, path);
}

absl::Status ScriptReplica::SaveBeginning(const Path& path) {
  const StateParts model = {.model = true, .frozen = true};
  if (path.empty()) return plan_.sharded ? LendShards(link_, model) : absl::OkStatus();
  ASSIGN_OR_RETURN(TensorSource state, ListState(link_, model));
  return Write(Concatenated(std::move(state), FirstOuterState(plan_, data_->model())), path);
}

}  // namespace regatta
