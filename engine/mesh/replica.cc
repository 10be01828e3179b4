#include "engine/mesh/replica.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

// Between the attempts of a job that waits for its checkpoint to be stored.
constexpr absl::Duration kHaltedPause = absl::Milliseconds(200);
constexpr absl::Duration kTurnToStore = absl::Seconds(5);
constexpr int kMaxFailures = 3;
// How long a replica waits after a failure before it votes against. A peer that has just died looks
// unreachable too, until the lighthouse says that it is dead. And a peer whose gradient has spoilt
// the sum needs a moment to own up.
constexpr absl::Duration kBenefitOfDoubt = absl::Milliseconds(500);

bool WantsToLeave(const Replica::Conditions& conditions) {
  return conditions.draining || conditions.pausing;
}

// Whether `until`, which is set `length` ahead the first time, has come.
bool Waited(std::optional<absl::Time>& until, absl::Duration length, absl::Time now) {
  if (!until) until = now + length;
  return now >= *until;
}

}  // namespace

Replica::Orders Replica::OrdersOf(const v1::Assignment& assignment, const std::string& worker,
                                  uint64_t incarnation, const std::string& address) {
  const v1::Task::Replicate& task = assignment.task().replicate();
  v1::ReplicateRequest identity;
  identity.set_job_id(assignment.job_id());
  identity.set_term(task.term());
  identity.set_quorum_key(assignment.quorum_key());
  v1::Replica& self = *identity.mutable_replica();
  self.set_worker(worker);
  self.set_incarnation(incarnation);
  self.set_task(assignment.task().ref().number());
  self.set_slot(assignment.slot());
  self.set_address(address);
  return {Plan(assignment.job()), assignment.data(), std::move(identity),
          ProgressTracker::StateAt(task.checkpoint())};
}

Replica::Replica(Orders orders, std::unique_ptr<ProgressTracker> held)
    : orders_(std::move(orders)),
      tracker_(std::move(held)),
      request_(orders_.identity),
      gathered_round_(orders_.checkpoint.progress().round()) {
  *request_.mutable_checkpoint() = orders_.checkpoint.progress().version();
  request_.set_sharded(plan().sharded);
  request_.set_keep_deals(!plan().steps_together());
  if (plan().sharded) tracker_.reset();
  if (tracker_ != nullptr) *request_.mutable_version() = tracker_->progress().version();
  queued_.emplace_back(Send{});
}

std::unique_ptr<ProgressTracker> Replica::Release() && {
  return phase_ == Phase::kApplying ? nullptr : std::move(tracker_);
}

// Every replica that is not sharded has the whole of the last commit, so for a pause it drops
// whatever it is doing, and needs no vote.
bool Replica::StopsAlone(const Conditions& conditions) const {
  return conditions.pausing && !plan().sharded;
}

bool Replica::Open(const Conditions& conditions) const {
  return latest_->attempt().number() == attempt().number() && !StopsAlone(conditions);
}

Replica::Action Replica::Next(const Conditions& conditions, absl::Time now, absl::Time date) {
  if (phase_ == Phase::kApplying) AfterCommit(conditions);
  if (queued_.empty()) return Decide(conditions, now, date);
  Action action = std::move(queued_.front());
  queued_.pop_front();
  return action;
}

Replica::Action Replica::Decide(const Conditions& conditions, absl::Time now, absl::Time date) {
  if (phase_ == Phase::kVoted && request_.vote().has_contribution() &&
      latest_->verdict().attempt() == attempt().number()) {
    return TakeVerdict(now, date);
  }
  if (phase_ != Phase::kIdle && !Open(conditions)) {
    phase_ = Phase::kIdle;
    return Drop{};
  }
  switch (phase_) {
    case Phase::kIdle:
      return StopsAlone(conditions) ? StopForPause(conditions, now) : TakeAttempt(conditions);
    case Phase::kPreparing:
      return BeginWork(conditions, now);
    case Phase::kAwaitingSlowest:
      if (!latest_->attempt().trained()) return Wait{};
      phase_ = Phase::kWorking;
      return Exchange{};
    case Phase::kDoubting:
      if (Waited(resume_at_, kBenefitOfDoubt, now)) return VoteAgainst();
      return Wait{resume_at_.value_or(now)};
    default:
      return Wait{};
  }
}

// The first rank stores the state. The others wait their turns, in case it cannot.
Replica::Action Replica::StopForPause(const Conditions& conditions, absl::Time now) {
  if (tracker_ == nullptr || (orders_.fixed_ranks && rank_ > 0)) return End{};
  if (!Waited(turn_at_, kTurnToStore * rank_, now)) return Wait{turn_at_.value_or(now)};
  tracker_->CloseLine();
  Store last{tracker_->state(), conditions.archive.offered_round < tracker_->progress().round()};
  last.state.mutable_progress()->set_paused(true);
  queued_.emplace_back(End{});
  return last;
}

Replica::Action Replica::TakeAttempt(const Conditions& conditions) {
  if (!conditions.archive.refusal.ok()) return End{conditions.archive.refusal};
  if (!latest_->has_attempt() && WantsToLeave(conditions)) return End{};
  if (latest_->attempt().number() <= attempt().number()) {
    if (latest_->expelled().empty()) return Wait{};
    return End{absl::PermissionDeniedError(latest_->expelled())};
  }
  taken_ = latest_;
  phase_ = Phase::kPreparing;
  resume_at_.reset();
  const auto& all = attempt().participants();
  const auto own = std::ranges::find(all, request_.replica().worker(),
                                     [](const auto& one) { return one.replica().worker(); });
  if (own == all.end()) return End{absl::InternalError("it has no place in its own attempt")};
  rank_ = static_cast<int>(own - all.begin());
  if (group_ != attempt().group()) queued_.emplace_back(JoinGroup{});
  group_ = attempt().group();
  const auto needs_us = [this](const v1::Participant& peer) {
    return peer.has_from_rank() && std::cmp_equal(peer.from_rank(), rank_);
  };
  if (tracker_ != nullptr && std::ranges::any_of(all, needs_us)) queued_.emplace_back(OfferState{});
  if (own->heal_case() != v1::Participant::HEAL_NOT_SET) {
    phase_ = Phase::kLoading;
    queued_.emplace_back(LoadState{own->has_from_rank() ? static_cast<int>(own->from_rank()) : -1});
  }
  // This wait is over already, so the caller asks again at once.
  return Wait{absl::InfinitePast()};
}

void Replica::OnLoading() {
  tracker_.reset();
  request_.clear_version();
}

void Replica::OnLoaded(internal::TrackerState state) {
  tracker_ = std::make_unique<ProgressTracker>(plan(), orders_.data, std::move(state));
  *request_.mutable_version() = tracker_->progress().version();
  deal_ = 0;
  stepped_ = false;
  phase_ = Phase::kPreparing;
  queued_.emplace_back(Send{});
}

Replica::Action Replica::BeginWork(const Conditions& conditions, absl::Time now) {
  // This happens if the replica gave its last attempt up, because its stream was refused, before it
  // heard that the attempt had committed.
  if (tracker_ == nullptr ||
      OrderOf(tracker_->progress().version()) != OrderOf(attempt().version())) {
    OnFailure(absl::UnavailableError("the lighthouse took it for up to date"), {}, now);
    return Wait{now};
  }
  if (orders_.fixed_ranks && tracker_->done()) return End{};
  if (tracker_->Disbands()) {
    BeginVote();
    if (WantsToLeave(conditions)) queued_.emplace_back(End{});
    return Send{};
  }
  if (tracker_->idling() && !orders_.fixed_ranks && !Waited(resume_at_, kHaltedPause, now))
    return Wait{resume_at_.value_or(now)};
  Work work{.continued = deal_ == attempt().deal()};
  if (!work.continued && stepped_) {
    stepped_ = false;
    return Rewind{};
  }
  if (!work.continued) dealt_at_ = now;
  deal_ = attempt().deal();
  stepped_ |= !tracker_->evaluating();
  const uint64_t round = tracker_->progress().round();
  work.gather = plan().sharded && tracker_->WantsCheckpoint() && gathered_round_ != round;
  if (work.gather) gathered_round_ = round;
  gathered_ |= work.gather;
  phase_ = Phase::kWorking;
  return work;
}

void Replica::OnTrained() {
  request_.set_trained_deal(deal_);
  phase_ = Phase::kAwaitingSlowest;
  queued_.emplace_back(Send{});
}

v1::Vote& Replica::BeginVote() {
  phase_ = Phase::kVoted;
  request_.mutable_vote()->Clear();
  request_.mutable_vote()->set_attempt(attempt().number());
  return *request_.mutable_vote();
}

void Replica::OnWork(v1::Contribution part, const Conditions& conditions,
                     std::optional<EvaluationSums> pooled) {
  part.set_wants_checkpoint(tracker_->CheckpointIsLate() || WantsToLeave(conditions));
  part.set_leaving(WantsToLeave(conditions));
  part.set_checkpoint_round(conditions.archive.stored_round);
  part.set_muted(conditions.archive.muted);
  *BeginVote().mutable_contribution() = std::move(part);
  pooled_ = std::move(pooled);
  queued_.emplace_back(Send{});
}

void Replica::OnFailure(absl::Status cause, std::vector<size_t> unreachable, absl::Time now) {
  if (phase_ == Phase::kIdle) return;
  queued_.clear();
  // The tracker has moved on and the tensors may not have, so the tensors belong to no version.
  if (phase_ == Phase::kApplying) {
    tracker_.reset();
    phase_ = Phase::kIdle;
    queued_.emplace_back(End{std::move(cause)});
    return;
  }
  failure_ = std::move(cause);
  accused_ = std::move(unreachable);
  phase_ = Phase::kDoubting;
  resume_at_ = orders_.fixed_ranks ? now : now + kBenefitOfDoubt;
}

Replica::Action Replica::VoteAgainst() {
  // A sharded mesh would end with the vote, and its next task would not know that this had failed.
  if (orders_.fixed_ranks || (plan().sharded && accused_.empty())) return End{failure_};
  v1::Vote& vote = BeginVote();
  for (const size_t rank : accused_)
    vote.add_unreachable(attempt().participants(static_cast<int>(rank)).replica().worker());
  std::string company;
  for (const auto& peer : attempt().participants())
    absl::StrAppend(&company, peer.replica().task(), " ");
  if (failed_with_ != company) failures_ = 0;
  failed_with_ = std::move(company);
  if (++failures_ >= kMaxFailures) {
    queued_.emplace_back(End{absl::UnavailableError(
        absl::StrCat("three attempts with the same peers failed: ", failure_.message()))});
  }
  return Send{};
}

Replica::Action Replica::TakeVerdict(absl::Time now, absl::Time date) {
  const v1::Verdict& verdict = latest_->verdict();
  const auto& parts = verdict.contributions();
  Apply apply{.round = tracker_->progress().round() + 1};
  if (tracker_->Applies(verdict)) {
    for (const v1::Contribution& part : parts) {
      apply.samples += part.samples();
      apply.weight += part.has_weight() ? part.weight() : static_cast<double>(part.samples());
    }
  }
  checkpoint_ = tracker_->Commit(attempt(), verdict, now - dealt_at_, date, pooled_);
  *request_.mutable_version() = verdict.version();
  // The first that gets through to the coordinator speaks for all.
  const auto speaker = std::ranges::find(parts, false, &v1::Contribution::muted);
  speaks_ = (speaker == parts.end() ? 0 : speaker - parts.begin()) == rank_;
  stepped_ &= apply.weight == 0;
  failures_ = 0;
  phase_ = Phase::kApplying;
  return apply;
}

void Replica::AfterCommit(const Conditions& conditions) {
  phase_ = Phase::kIdle;
  const v1::MeshProgress& progress = tracker_->progress();
  // A replica that cannot reach the coordinator keeps trying.
  if (speaks_ || conditions.archive.muted) queued_.emplace_back(Report{});
  // The checkpoint that this task started from was stored before its evaluation, so the archive
  // still lacks the result.
  if (speaks_ && orders_.checkpoint.evaluation_due() && !progress.evaluation_due() &&
      progress.round() == orders_.checkpoint.progress().round()) {
    queued_.emplace_back(Store{tracker_->state(), /*tensors=*/false});
  }
  // Shards are gathered on the first rank.
  const bool stores = plan().sharded ? rank_ == 0 && gathered_ : speaks_;
  gathered_ &= !checkpoint_;
  if (checkpoint_ && stores && conditions.archive.offered_round < progress.round())
    queued_.emplace_back(Store{tracker_->state(), /*tensors=*/true});
  if (checkpoint_ && conditions.draining && !plan().sharded) queued_.emplace_back(End{});
}

}  // namespace regatta
