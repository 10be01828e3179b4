#include "engine/mesh/session.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kResponsePoll = absl::Milliseconds(20);

absl::Status AttemptIsOver() { return absl::UnavailableError("the attempt is over"); }

}  // namespace

MeshSession::MeshSession(Replica::Orders orders, std::unique_ptr<ProgressTracker>& held,
                         Surroundings around)
    : held_(held),
      around_(std::move(around)),
      checkpoint_(orders.checkpoint),
      replica_(std::move(orders), std::move(held)) {}

MeshSession::~MeshSession() { held_ = std::move(replica_).Release(); }

Replica::Conditions MeshSession::conditions() const {
  return {around_.quorum.draining(), around_.quorum.pausing(), around_.archive.standing()};
}

Replica::Action MeshSession::Next() {
  replica_.OnResponse(latest_ = around_.quorum.Await(latest_, absl::ZeroDuration()));
  return replica_.Next(conditions(), MonotonicNow(), absl::Now());
}

absl::Status MeshSession::Run() {
  while (true) {
    ASSIGN_OR_RETURN(const bool has_share, Begin());
    if (!has_share) return absl::OkStatus();
    const absl::Status stepped = around_.replicable.Step(*this);
    if (!stepped.ok()) RETURN_IF_ERROR(Abort(stepped));
  }
}

absl::StatusOr<bool> MeshSession::Advance(bool until_group) {
  while (true) {
    const Replica::Action action = Next();
    if (const auto* end = std::get_if<Replica::End>(&action)) {
      RETURN_IF_ERROR(end->status);
      return false;
    }
    if (const auto* work = std::get_if<Replica::Work>(&action)) {
      work_ = *work;
      around_.enter(tracker().evaluating() ? "evaluating" : "training");
      PutOffProbe();
      return true;
    }
    const absl::Status done = Do(action);
    // That a checkpoint cannot be stored has nothing to do with the peers.
    if (std::holds_alternative<Replica::Store>(action)) RETURN_IF_ERROR(done);
    if (!done.ok()) RETURN_IF_ERROR(Abort(done));
    if (done.ok() && until_group && std::holds_alternative<Replica::JoinGroup>(action)) return true;
  }
}

absl::Status MeshSession::Do(const Replica::Action& action) {
  if (const auto* wait = std::get_if<Replica::Wait>(&action)) {
    if (wait->until == absl::InfiniteFuture()) around_.enter("joining");
    return Wait(wait->until);
  }
  if (const auto* load = std::get_if<Replica::LoadState>(&action)) return LoadState(load->source);
  if (const auto* store = std::get_if<Replica::Store>(&action)) return Store(*store);
  if (std::holds_alternative<Replica::Send>(action)) return around_.quorum.Send(replica_.request());
  if (std::holds_alternative<Replica::OfferState>(action)) return OfferState();
  if (std::holds_alternative<Replica::Rewind>(action)) return around_.replicable.Rewind();
  if (std::holds_alternative<Replica::Report>(action)) around_.archive.Report(tracker().progress());
  if (std::holds_alternative<Replica::Drop>(action)) serving_.reset();
  if (!std::holds_alternative<Replica::JoinGroup>(action)) return absl::OkStatus();
  PutOffProbe();
  const std::optional<Seat> seat = around_.quorum.SeatIn(attempt(), rank());
  return seat ? around_.replicable.JoinGroup(*seat, *this) : absl::OkStatus();
}

absl::Status MeshSession::Wait(absl::Time until) {
  RETURN_IF_ERROR(around_.tick(absl::ZeroDuration()));
  if (const absl::Duration rest = until - MonotonicNow(); rest > absl::ZeroDuration())
    around_.quorum.Await(latest_, std::min(rest, kResponsePoll));
  return absl::OkStatus();
}

absl::Status MeshSession::OfferState() {
  ASSIGN_OR_RETURN(TensorSource tensors,
                   around_.replicable.Committed(Replicable::Purpose::kHealing));
  ASSIGN_OR_RETURN(
      serving_, around_.quorum.Offer(attempt(), rank(), {tracker().state(), std::move(tensors)}));
  return absl::OkStatus();
}

absl::Status MeshSession::LoadState(int source) {
  CommittedState state;
  if (source < 0) {
    around_.enter("fetching");
    absl::StatusOr<TensorSource> tensors = around_.archive.Fetch();
    if (!tensors.ok()) return absl::UnavailableError(tensors.status().message());
    state = {checkpoint_, *std::move(tensors)};
  } else {
    around_.enter("healing");
    std::cerr << "healing from " + attempt().participants(source).replica().worker() + "\n";
    PutOffProbe();
    ASSIGN_OR_RETURN(state,
                     around_.quorum.Receive(attempt(), source, [this] { return KeepWaiting(); }));
  }
  replica_.OnLoading();
  const absl::Status loaded = around_.replicable.Load(state.tensors);
  if (absl::IsFailedPrecondition(loaded))
    return Prefixed("the job's model does not fit this worker's", loaded);
  RETURN_IF_ERROR(loaded);
  const uint64_t round = state.tracker.progress().round();
  if (source >= 0) std::cerr << absl::StrCat("healed at round ", round, "\n");
  replica_.OnLoaded(std::move(state.tracker));
  return absl::OkStatus();
}

absl::Status MeshSession::Store(const Replica::Store& store) {
  Archive& archive = around_.archive;
  if (!store.tensors) return archive.Amend(store.state);
  TensorSource tensors;
  if (archive.spool().empty()) {
    ASSIGN_OR_RETURN(tensors, around_.replicable.Committed(Replicable::Purpose::kCheckpoint));
  } else if (!plan().sharded) {
    RETURN_IF_ERROR(around_.replicable.Save(archive.spool()));
  }
  return archive.Store(store.state, std::move(tensors));
}

absl::Status MeshSession::CheckOpen() {
  RETURN_IF_ERROR(around_.tick(absl::ZeroDuration()));
  replica_.OnResponse(latest_ = around_.quorum.Await(latest_, absl::ZeroDuration()));
  return replica_.Open({.pausing = pausing()}) ? absl::OkStatus() : AttemptIsOver();
}

bool MeshSession::Placeless() const {
  return !around_.quorum.Await(latest_, absl::ZeroDuration())->has_attempt();
}

// The lighthouse gets the first chance to notice a peer that has gone.
void MeshSession::PutOffProbe() {
  probe_at_ = MonotonicNow() + FromProto(latest_->heartbeat_timeout());
}

absl::Status MeshSession::KeepWaiting() {
  return MonotonicNow() < probe_at_ ? CheckOpen() : ProbePeers();
}

absl::Status MeshSession::ProbePeers() {
  RETURN_IF_ERROR(CheckOpen());
  ASSIGN_OR_RETURN(unreachable_, around_.quorum.Probe(attempt(), [this] { return CheckOpen(); }));
  PutOffProbe();
  return unreachable_.empty() ? absl::OkStatus()
                              : absl::UnavailableError("a peer cannot be reached");
}

absl::Status MeshSession::BeginSync() {
  around_.enter("syncing");
  PutOffProbe();
  return CheckOpen();
}

template <typename Wanted>
absl::StatusOr<Wanted> MeshSession::AwaitAction(bool probing) {
  while (true) {
    const Replica::Action action = Next();
    if (const auto* wanted = std::get_if<Wanted>(&action)) return *wanted;
    const auto* wait = std::get_if<Replica::Wait>(&action);
    if (wait != nullptr && probing) RETURN_IF_ERROR(KeepWaiting());
    RETURN_IF_ERROR(wait == nullptr ? Do(action) : Wait(wait->until));
    if (std::holds_alternative<Replica::Drop>(action)) return AttemptIsOver();
  }
}

absl::Status MeshSession::AwaitSlowest() {
  RETURN_IF_ERROR(BeginSync());
  replica_.OnTrained();
  RETURN_IF_ERROR(AwaitAction<Replica::Exchange>(/*probing=*/true).status());
  return BeginSync();
}

absl::StatusOr<Replica::Apply> MeshSession::Commit(v1::Contribution work,
                                                   std::optional<EvaluationSums> pooled) {
  if (work_.gather)
    RETURN_IF_ERROR(around_.replicable.Save(rank() == 0 ? around_.archive.spool() : Path()));
  replica_.OnWork(std::move(work), conditions(), std::move(pooled));
  ASSIGN_OR_RETURN(const Replica::Apply apply, AwaitAction<Replica::Apply>(/*probing=*/false));
  // No peer may get a mixture of two versions.
  serving_.reset();
  return apply;
}

absl::Status MeshSession::Abort(const absl::Status& cause) {
  if (!absl::IsUnavailable(cause)) return cause;
  if (unreachable_.empty()) {
    if (absl::Status probed = ProbePeers(); !absl::IsUnavailable(probed)) RETURN_IF_ERROR(probed);
  }
  replica_.OnFailure(cause, std::exchange(unreachable_, {}), MonotonicNow());
  return absl::OkStatus();
}

}  // namespace regatta
