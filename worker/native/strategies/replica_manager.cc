#include "worker/native/strategies/replica_manager.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/job/traits.h"
#include "engine/mesh/lighthouse_link.h"
#include "engine/mesh/probe_port.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

constexpr absl::Duration kPoll = absl::Milliseconds(20);
// Between the reviews of a course that waits for its checkpoint to be stored.
constexpr absl::Duration kHaltedPause = absl::Milliseconds(200);
constexpr absl::Duration kTurnToStore = absl::Seconds(5);
constexpr int kMaxFailures = 3;
// A peer that has just died looks unreachable too, until the lighthouse says so. And one whose
// gradient has spoilt the sum needs a moment to own up.
constexpr absl::Duration kBenefitOfDoubt = absl::Milliseconds(500);
// A group that is abandoned while it connects holds threads and sockets until its peer wakes or it
// times out. Survivors gather them at the same rate, so each slot has a few more, and they do not
// all give up at once.
constexpr uint32_t kMaxGroups = 32;

// Within an attempt, Cancelled means that the lighthouse has moved on, and Unavailable that this
// replica should vote against it.
class Manager {
 public:
  Manager(ReplicaState& state, const ReplicaTask& task)
      : state_(state),
        task_(task),
        spec_(task.assignment.job()),
        source_(spec_, task.data.train, IsLocal(spec_) ? task.assignment.slot() : 0),
        request_(FirstRequest()),
        link_(task.lighthouse, request_) {}

  absl::Status Run() {
    while (!leaving_ && !StopsAlone()) {
      absl::Status status = JoinAttempt();
      if (absl::IsUnavailable(status)) status = VoteAgainst(status);
      if (!absl::IsCancelled(status)) RETURN_IF_ERROR(status);
    }
    return StopsAlone() ? StoreForPause() : absl::OkStatus();
  }

 private:
  const v1::Attempt& attempt() const { return heard_->attempt(); }
  const ProgressTracker& course() const { return *state_.course(); }
  const v1::Task::Replicate& orders() const { return task_.assignment.task().replicate(); }
  // Every replica that is not sharded has the whole of the last commit, so for a pause it drops
  // whatever it is doing, and needs no vote.
  bool StopsAlone() const { return task_.pausing() && !IsSharded(spec_); }
  bool WantsToLeave() const { return task_.draining() || task_.pausing(); }

  absl::Status Tick(absl::Duration rest = {}) const {
    RETURN_IF_ERROR(task_.control.on_batch(0, rest));
    return StopsAlone() ? absl::CancelledError() : absl::OkStatus();
  }

  absl::Status JoinAttempt() {
    task_.enter("joining");
    ASSIGN_OR_RETURN(heard_, AwaitResponse([&](const v1::ReplicateResponse& response) {
                       return response.attempt().number() > attempt().number() ||
                              (!response.has_attempt() && WantsToLeave());
                     }));
    leaving_ = !heard_->has_attempt();
    return leaving_ ? absl::OkStatus() : Attempt();
  }

  // The first rank stores it. The others wait their turns, in case it cannot.
  absl::Status StoreForPause() {
    if (state_.course() == nullptr) return absl::OkStatus();
    task_.enter("sending");
    RETURN_IF_ERROR(
        task_.control.on_batch(0, kTurnToStore * (group_ == nullptr ? 0 : group_->rank())));
    state_.CloseLine();
    internal::TrackerState last = course().state();
    last.mutable_progress()->set_paused(true);
    const bool offered = task_.archive.standing().offered_round >= last.progress().round();
    task_.archive.Store(last,
                        offered ? Bundle() : BundleOf(CopyToHost(state_.strategy().Committed())));
    return absl::OkStatus();
  }

  v1::ReplicateRequest FirstRequest() {
    if (IsSharded(spec_) || (state_.course() != nullptr && !course().Suits(task_.assignment))) {
      state_.Forget();
    }
    v1::ReplicateRequest request;
    request.set_job_id(task_.assignment.job_id());
    request.set_term(orders().term());
    request.set_quorum_key(task_.assignment.quorum_key());
    *request.mutable_checkpoint() = orders().checkpoint().version();
    request.set_sharded(IsSharded(spec_));
    request.set_keep_deals(state_.strategy().TrainsAlone());
    if (state_.course() != nullptr) *request.mutable_version() = course().progress().version();
    v1::Replica& self = *request.mutable_replica();
    self.set_worker(task_.worker);
    self.set_incarnation(task_.incarnation);
    self.set_task(task_.assignment.task().ref().number());
    self.set_slot(task_.assignment.slot());
    self.set_address(task_.beacon.ToString());
    return request;
  }

  template <typename Wanted>
  absl::StatusOr<LighthouseLink::Response> AwaitResponse(Wanted wanted) const {
    for (auto response = link_.Latest();; response = link_.AwaitOther(response, kPoll)) {
      if (wanted(*response)) return response;
      if (!response->expelled().empty()) return absl::PermissionDeniedError(response->expelled());
      RETURN_IF_ERROR(Tick());
    }
  }

  bool IsOpen(const v1::ReplicateResponse& response) const {
    return response.attempt().number() == attempt().number();
  }

  absl::Status CheckOpen() const {
    RETURN_IF_ERROR(Tick());
    return IsOpen(*link_.Latest()) ? absl::OkStatus() : absl::CancelledError();
  }

  absl::Status Attempt() {
    RETURN_IF_ERROR(task_.archive.standing().refusal);
    RETURN_IF_ERROR(JoinGroup());
    ASSIGN_OR_RETURN(const std::unique_ptr<HealingSource> serving, OfferState());
    RETURN_IF_ERROR(Heal());
    if (state_.course() == nullptr ||
        OrderOf(course().progress().version()) != OrderOf(attempt().version())) {
      return absl::UnavailableError("the lighthouse took it for up to date");
    }
    if (course().Disbands()) {
      leaving_ = WantsToLeave();
      BeginVote();
      link_.Send(request_);
      return absl::OkStatus();
    }
    PutOffProbe();
    if (std::exchange(deal_, attempt().deal()) != attempt().deal()) {
      if (std::exchange(stepped_, false)) state_.strategy().Rewind();
      plan_ = nullptr;
      work_.Clear();
      dealt_at_ = MonotonicNow();
    }
    ASSIGN_OR_RETURN(v1::Contribution part, course().reviewing() ? Review() : TrainShare());
    const Archive::Standing standing = task_.archive.standing();
    part.set_wants_checkpoint(course().CheckpointIsLate() || WantsToLeave());
    part.set_leaving(WantsToLeave());
    part.set_checkpoint_round(standing.stored_round);
    part.set_muted(standing.muted);
    *BeginVote().mutable_contribution() = std::move(part);
    link_.Send(request_);
    ASSIGN_OR_RETURN(const LighthouseLink::Response decided,
                     AwaitResponse([this](const auto& response) { return !IsOpen(response); }));
    if (decided->verdict().attempt() != attempt().number()) return absl::CancelledError();
    return Commit(decided->verdict());
  }

  absl::Status JoinGroup() {
    if (std::exchange(group_number_, attempt().group()) == attempt().group()) {
      return absl::OkStatus();
    }
    if (std::cmp_greater(Group::Running(), kMaxGroups + task_.assignment.slot() % kMaxGroups)) {
      return absl::InternalError("too many abandoned process groups still wait for their peers");
    }
    const auto& participants = attempt().participants();
    const auto own = std::ranges::find(participants, task_.worker,
                                       [](const auto& p) { return p.replica().worker(); });
    group_ =
        std::make_unique<Group>(GroupOptions{.rank = static_cast<int>(own - participants.begin()),
                                             .size = participants.size(),
                                             .host = task_.beacon.host,
                                             .timeout = FromProto(spec_.timeouts().stall()),
                                             .rendezvous = link_.RendezvousOf(group_number_),
                                             .gpu = task_.gpu},
                                [this] { return KeepWaiting(); });
    return absl::OkStatus();
  }

  // The lighthouse gets the first chance to notice a peer that has gone.
  void PutOffProbe() { probe_at_ = MonotonicNow() + FromProto(heard_->heartbeat_timeout()); }

  absl::Status KeepWaiting() { return MonotonicNow() < probe_at_ ? CheckOpen() : ProbePeers(); }

  absl::Status ProbePeers() {
    std::vector<std::string> addresses;
    for (const auto& peer : attempt().participants()) addresses.push_back(peer.replica().address());
    ASSIGN_OR_RETURN(unreachable_, FindUnreachable(addresses, [this] { return CheckOpen(); }));
    PutOffProbe();
    return unreachable_.empty() ? absl::OkStatus()
                                : absl::UnavailableError("a peer cannot be reached");
  }

  Appointment AppointmentWith(int source) const {
    return {link_.RendezvousOf(group_number_),
            absl::StrCat("heal/", attempt().number(), "/", source)};
  }

  // Null unless a peer heals from this replica.
  absl::StatusOr<std::unique_ptr<HealingSource>> OfferState() const {
    const auto needs_us = [this](const v1::Participant& peer) {
      return peer.has_from_rank() && std::cmp_equal(peer.from_rank(), group_->rank());
    };
    if (state_.course() == nullptr || std::ranges::none_of(attempt().participants(), needs_us))
      return nullptr;
    return HealingSource::Open(task_.beacon.host, state_.Share(), AppointmentWith(group_->rank()));
  }

  absl::Status Heal() {
    const v1::Participant& own = attempt().participants(group_->rank());
    if (own.has_from_checkpoint()) {
      task_.enter("fetching");
      const absl::StatusOr<Bundle> tensors = task_.archive.Fetch();
      if (!tensors.ok()) return absl::UnavailableError(tensors.status().message());
      RETURN_IF_ERROR(
          state_.Load(*tensors, ProgressTracker::StateAt(orders().checkpoint()), *group_));
      const uint64_t round = course().progress().round();
      if (round > 0) std::cerr << "going on from the checkpoint of round " << round << '\n';
    } else if (own.has_from_rank()) {
      const auto source = static_cast<int>(own.from_rank());
      task_.enter("healing");
      std::cerr << "healing from " + attempt().participants(source).replica().worker() + "\n";
      PutOffProbe();
      const auto receive = [&](Remedy& into) {
        return ReceiveRemedy(
            AppointmentWith(source), FromProto(spec_.timeouts().stall()),
            [this] { return KeepWaiting(); }, into);
      };
      RETURN_IF_ERROR(state_.Heal(receive, *group_));
      std::cerr << absl::StrCat("healed at round ", course().progress().round(), "\n");
    } else {
      return absl::OkStatus();
    }
    deal_ = 0;
    *request_.mutable_version() = course().progress().version();
    link_.Send(request_);
    return absl::OkStatus();
  }

  absl::StatusOr<v1::Contribution> Review() {
    const internal::TrackerState& due = course().state();
    if (!due.evaluation_due() && !due.checkpoint_due()) RETURN_IF_ERROR(Tick(kHaltedPause));
    task_.enter("evaluating");
    LoopControl while_open = task_.control;
    while_open.on_batch = [this](double progress, absl::Duration rest) {
      RETURN_IF_ERROR(task_.control.on_batch(progress, rest));
      return IsOpen(*link_.Latest()) ? absl::OkStatus() : absl::CancelledError();
    };
    bool cut = false;
    while_open.cut_short = [&] { return cut = task_.pausing(); };
    ASSIGN_OR_RETURN(v1::Contribution part,
                     state_.Review(attempt(), task_.data.test, while_open, *group_));
    part.set_pausing(cut);

    RETURN_IF_ERROR(BeginSync());
    if (IsSharded(spec_) && course().WantsCheckpoint()) RETURN_IF_ERROR(GatherShards());
    RETURN_IF_ERROR(group_->Await());
    return part;
  }

  // Into a file of the first rank's, once for each round.
  absl::Status GatherShards() {
    const uint64_t round = course().progress().round();
    if (std::exchange(gathered_round_, round) == round) return absl::OkStatus();
    if (group_->rank() != 0) return state_.Save({}, *group_).status();
    const ScratchPath spool(task_.spool);
    RETURN_IF_ERROR(state_.Save(spool.path(), *group_).status());
    ASSIGN_OR_RETURN(gathered_, TakeSpooled(spool.path()));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::Contribution> TrainShare() {
    task_.enter("training");
    if (!plan_) plan_ = state_.PlanShare(attempt(), task_.worker, source_);
    stepped_ = true;
    // The next attempt may keep the deal, and then goes on from the next batch.
    const BatchPlan while_open = [this] {
      return IsOpen(*link_.Latest()) && !StopsAlone() ? plan_() : std::nullopt;
    };
    RETURN_IF_ERROR(state_.Train(source_, while_open, task_.control, *group_, work_));
    RETURN_IF_ERROR(BeginSync());
    if (state_.strategy().TrainsAlone()) RETURN_IF_ERROR(AwaitSlowest());
    RETURN_IF_ERROR(state_.strategy().Exchange(work_.samples(), *group_));
    work_.set_bytes_sent(group_->TakeBytesSent());
    return work_;
  }

  // A collective times out, so this wait comes before it.
  absl::Status AwaitSlowest() {
    request_.set_trained_deal(deal_);
    link_.Send(request_);
    for (auto response = link_.Latest(); !response->attempt().trained();
         response = link_.AwaitOther(response, kPoll)) {
      RETURN_IF_ERROR(KeepWaiting());
    }
    return BeginSync();
  }

  absl::Status BeginSync() {
    task_.enter("syncing");
    PutOffProbe();
    return CheckOpen();
  }

  v1::Vote& BeginVote() {
    request_.mutable_vote()->Clear();
    request_.mutable_vote()->set_attempt(attempt().number());
    return *request_.mutable_vote();
  }

  absl::Status VoteAgainst(const absl::Status& cause) {
    if (unreachable_.empty()) {
      if (absl::Status probed = ProbePeers(); !absl::IsUnavailable(probed)) RETURN_IF_ERROR(probed);
    }
    const std::vector<size_t> accused = std::exchange(unreachable_, {});
    for (absl::Duration waited; waited < kBenefitOfDoubt; waited += kPoll) {
      RETURN_IF_ERROR(Tick(kPoll));
      RETURN_IF_ERROR(CheckOpen());
    }
    // The vote would end the task, and the next one would not know that this one had failed.
    if (IsSharded(spec_) && accused.empty()) return cause;
    v1::Vote& vote = BeginVote();
    for (const size_t rank : accused) {
      vote.add_unreachable(attempt().participants(static_cast<int>(rank)).replica().worker());
    }
    link_.Send(request_);
    std::string company;
    for (const auto& peer : attempt().participants()) {
      absl::StrAppend(&company, peer.replica().task(), " ");
    }
    if (std::exchange(failed_with_, company) != company) failures_ = 0;
    if (++failures_ < kMaxFailures) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("three attempts with the same peers failed: ", cause.message()));
  }

  absl::Status Commit(const v1::Verdict& verdict) {
    ASSIGN_OR_RETURN(const bool checkpoint,
                     state_.Commit(attempt(), verdict, MonotonicNow() - dealt_at_));
    *request_.mutable_version() = verdict.version();
    stepped_ = false;
    failures_ = 0;
    leaving_ = checkpoint && task_.draining() && !IsSharded(spec_);
    // The first that gets through to the coordinator speaks for all. One that does not keeps
    // trying.
    const auto& parts = verdict.contributions();
    const auto speaker = std::ranges::find(parts, false, &v1::Contribution::muted);
    const bool speaks = (speaker == parts.end() ? 0 : speaker - parts.begin()) == group_->rank();
    const Archive::Standing standing = task_.archive.standing();
    if (speaks || standing.muted) task_.archive.Report(course().progress());
    // The task's checkpoint was stored before its evaluation.
    if (speaks && orders().checkpoint().evaluation_due() && !course().state().evaluation_due() &&
        course().progress().round() == orders().checkpoint().round())
      task_.archive.Store(course().state(), {});
    if (!checkpoint || standing.offered_round >= course().progress().round())
      return absl::OkStatus();
    if (gathered_.read) {
      task_.archive.Store(course().state(), std::exchange(gathered_, {}));
    } else if (speaks && !IsSharded(spec_)) {
      task_.archive.Store(course().state(), BundleOf(CopyToHost(state_.strategy().Committed())));
    }
    return absl::OkStatus();
  }

  ReplicaState& state_;
  const ReplicaTask& task_;
  const v1::JobSpec& spec_;
  SampleSource source_;
  v1::ReplicateRequest request_;
  LighthouseLink link_;
  // The response that the attempt in hand came with.
  LighthouseLink::Response heard_ = std::make_shared<v1::ReplicateResponse>();
  bool leaving_ = false;

  std::unique_ptr<Group> group_;
  uint64_t group_number_ = 0;
  absl::Time probe_at_;
  // Ranks.
  std::vector<size_t> unreachable_;
  // Votes against since the last commit, and the tasks that took part in those attempts.
  int failures_ = 0;
  std::string failed_with_;

  // The deal in hand: its remaining batches, and the sums of those that are done.
  uint64_t deal_ = 0;
  absl::Time dealt_at_;
  BatchPlan plan_;
  v1::Contribution work_;
  // Under `fsdp`: the last round whose shards need no gathering, and on the first rank the result.
  uint64_t gathered_round_ = orders().checkpoint().round();
  Bundle gathered_;
  // Whether the learner may differ from what was committed, as an earlier task may have left it.
  bool stepped_ = true;
};

}  // namespace

absl::Status RunReplica(ReplicaState& state, const ReplicaTask& task) {
  return Manager(state, task).Run();
}

}  // namespace regatta
