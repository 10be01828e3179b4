#include "tests/simulation/replica_shell.h"

#include <variant>

namespace regatta::simulation {
namespace {

// Far more than a commit, a healing and a share take together.
constexpr int kMostActionsAtOnce = 100;
// What a site trains in each round.
constexpr uint64_t kSiteSamples = 24;

}  // namespace

void ReplicaShell::Begin(const v1::Assignment& assignment) {
  End();
  Heed(assignment);
  if (held_ != nullptr && !held_->Suits(assignment)) held_.reset();
  session_ = std::make_unique<Session>(
      Session{.task = assignment.task(),
              .replica = Replica(Replica::OrdersOf(assignment, host_.worker, host_.incarnation, ""),
                                 std::move(held_)),
              .recorder = std::make_shared<FakeRecorder>(host_, assignment.task())});
  Advance();
}

void ReplicaShell::End() {
  if (session_ == nullptr) return;
  Cut({});
  WithdrawOffer();
  held_ = std::move(replica()).Release();
  session_.reset();
  ++turn_;
}

void ReplicaShell::Heed(const v1::Assignment& assignment) {
  draining_ = assignment.draining();
  pausing_ = assignment.pausing();
  Wake();
}

Replica::Conditions ReplicaShell::conditions() const {
  return {draining_, pausing_, session_->recorder->standing()};
}

Wire::Place ReplicaShell::PlaceOf(int rank) const {
  return {replica().request().term(), attempt().number(), rank};
}

// The loop.

void ReplicaShell::Advance() {
  ++turn_;
  session_->activity = Activity::kNone;
  for (int i = 0; session_ != nullptr && session_->activity == Activity::kNone; ++i) {
    Require(i < kMostActionsAtOnce, "a replica does not spin");
    std::visit([this](const auto& action) { Do(action); },
               replica().Next(conditions(), host_.loop.now(), host_.loop.now()));
  }
}

void ReplicaShell::Wake() {
  if (session_ == nullptr) return;
  const Activity activity = session_->activity;
  if (activity == Activity::kWaiting) return Advance();
  const bool interruptible = activity == Activity::kHealing || activity == Activity::kWorking;
  if (interruptible && !replica().Open(conditions())) Abort("the attempt is over");
}

Action ReplicaShell::Guarded(Action action) {
  return [weak = weak_from_this(), turn = turn_, action = std::move(action)] {
    if (const auto self = weak.lock(); self && self->turn_ == turn) action();
  };
}

void ReplicaShell::After(absl::Duration delay, Action action) {
  host_.loop.After(delay, host_.process, Guarded(std::move(action)));
}

// The first look is an event of its own too, since `done` may go on to Advance.
void ReplicaShell::Poll(const std::function<bool()>& done) {
  After(kTick / 8, [this, done] {
    if (!done()) Poll(done);
  });
}

// The stream to the lighthouse.

void ReplicaShell::Cut(absl::Duration notice) {
  if (connection_ != nullptr) std::exchange(connection_, nullptr)->Close(notice);
}

void ReplicaShell::Tick() {
  if (session_ == nullptr || !session_->sent || (connection_ != nullptr && connection_->open()))
    return;
  const v1::ReplicateRequest& request = replica().request();
  connection_ = std::make_shared<Connection>(host_.loop, host_.process, host_.lighthouse.process);
  stream_ = {QuorumName(request.job_id(), request.quorum_key()), request.term(), host_.worker,
             host_.lighthouse.Accept()};
  connection_->on_close = [&to = host_.lighthouse, stream = stream_] { to.Hangup(stream); };
  Transmit();
}

void ReplicaShell::Transmit() {
  if (connection_ == nullptr) return;
  const auto on_response = [weak = weak_from_this(),
                            number = stream_.number](const v1::ReplicateResponse& response) {
    const std::shared_ptr<ReplicaShell> self = weak.lock();
    if (self && self->connection_ && self->stream_.number == number) self->OnResponse(response);
  };
  connection_->ToServer([&to = host_.lighthouse, stream = stream_, request = session_->sent.value(),
                         connection = connection_,
                         on_response] { to.Hear(stream, request, connection, on_response); });
}

void ReplicaShell::OnResponse(const v1::ReplicateResponse& response) {
  if (response.over()) Cut({});
  Require(response.verdict().attempt() <= session_->voted_for,
          "nothing commits without every participant's vote");
  replica().OnResponse(std::make_shared<v1::ReplicateResponse>(response));
  Wake();
}

void ReplicaShell::CheckVote(const v1::Vote& vote) {
  if (vote.has_contribution()) {
    session_->loaded = false;
    session_->voted_for = vote.attempt();
    session_->voted_on = attempt().version().commits();
  } else if (session_->failed == vote.attempt()) {
    ++host_.wire.tally["a replica voted against"];
  } else if (replica().request().has_version() && replica().tracker().Disbands()) {
    ++host_.wire.tally["shards were dealt anew"];
  } else {
    // Unless the news of its healing is still on the way, or its stream was refused before it heard
    // that its last attempt had committed.
    Require(session_->loaded || (session_->voted_for > 0 &&
                                 session_->voted_on + 1 == attempt().version().commits()),
            "the lighthouse knows which version each participant holds");
  }
}

// The actions.

void ReplicaShell::Do(const Replica::Wait& wait) {
  if (wait.until <= host_.loop.now()) return;
  session_->activity = Activity::kWaiting;
  if (wait.until != absl::InfiniteFuture())
    After(wait.until - host_.loop.now(), [this] { Advance(); });
}

void ReplicaShell::Do(const Replica::Send& /*send*/) {
  const v1::ReplicateRequest& request = replica().request();
  if (session_->sent && session_->sent->vote().attempt() != request.vote().attempt())
    CheckVote(request.vote());
  session_->sent = request;
  Transmit();
}

void ReplicaShell::Do(const Replica::JoinGroup& /*join*/) { session_->group = attempt().group(); }

void ReplicaShell::Do(const Replica::OfferState& /*offer*/) {
  host_.wire.offers[session_->offer.emplace(PlaceOf(replica().rank()))] = {
      replica().tracker().state(), model_};
}

void ReplicaShell::WithdrawOffer() {
  if (session_->offer) host_.wire.offers.erase(*session_->offer);
  session_->offer.reset();
}

void ReplicaShell::Do(const Replica::LoadState& load) {
  Require(!replica().plan().sharded || (load.source < 0 && attempt().number() == 1),
          "shards come from the checkpoint, once in a term");
  if (load.source >= 0) {
    session_->activity = Activity::kHealing;
    return Poll([this, source = PlaceOf(load.source)] {
      const auto offer = host_.wire.offers.find(source);
      if (offer == host_.wire.offers.end()) return false;
      ++host_.wire.tally["a replica healed"];
      Load(offer->second);
      return true;
    });
  }
  session_->activity = Activity::kFetching;
  const v1::Task& task = session_->task;
  const Action fetched = Guarded([this] {
    const v1::MeshProgress& checkpoint = session_->task.replicate().checkpoint();
    if (checkpoint.round() > 0) ++host_.wire.tally["a mesh rolled back"];
    Load({ProgressTracker::StateAt(checkpoint), session_->task.model_digest()});
  });
  const Action refused = Guarded([this] { Abort("the checkpoint cannot be read"); });
  host_.call(task.ref(), [task, fetched, refused, read = host_.read_checkpoint](Job& job) {
    return job.FindTask(task.ref()).ok() && read(job) == task.model_digest() ? fetched : refused;
  });
}

void ReplicaShell::Load(const Snapshot& snapshot) {
  replica().OnLoading();
  session_->loaded = true;
  model_ = snapshot.model;
  change_ = 0;
  replica().OnLoaded(snapshot.tracker);
  Advance();
}

void ReplicaShell::Do(const Replica::Rewind& /*rewind*/) { change_ = 0; }

void ReplicaShell::Do(const Replica::Work& work) {
  const ProgressTracker& tracker = replica().tracker();
  Require(OrderOf(tracker.progress().version()) == OrderOf(attempt().version()),
          "every participant starts from the attempt's version");
  Require(
      std::cmp_greater_equal(attempt().participants_size(), replica().plan().job().workers().min()),
      "an attempt has at least `min` participants");
  Require(session_->group == attempt().group(), "a replica works in its attempt's group");
  session_->work = work;
  session_->activity = Activity::kWorking;
  tracker.evaluating() ? Evaluate() : Train();
}

void ReplicaShell::Evaluate() {
  Require(change_ == 0, "only the committed model is evaluated");
  After(kTick / 4, [this] {
    const ProgressTracker& tracker = replica().tracker();
    const v1::SampleRange range = tracker.TestShareOf(attempt(), replica().rank());
    const uint64_t samples = std::min(range.end(), kTestSamples) - range.begin();
    // It goes up and down, so that now and then a round is the best so far.
    const auto loss_sum = static_cast<double>(model_ % 100 * samples);
    v1::Contribution& part = session_->part = v1::Contribution();
    part.set_samples(samples);
    part.set_loss_sum(loss_sum);
    if (IsScript(replica().plan().job()))
      AddToMean(loss_sum, static_cast<double>(samples), (*part.mutable_metrics())[kLossMetric]);
    part.set_digest(model_);
    part.set_pausing(pausing_ && tracker.state().evaluation_due());
    Commit();
  });
}

void ReplicaShell::Train() {
  if (session_->work.continued) {
    ++host_.wire.tally["work outlived an aborted attempt"];
  } else {
    v1::Contribution& part = session_->part = v1::Contribution();
    const bool local = IsLocal(replica().plan().job());
    for (const auto& range : local ? Ranges{MakeRange(0, kSiteSamples)}
                                   : replica().tracker().ShareOf(attempt(), host_.worker)) {
      part.set_samples(part.samples() + SizeOf(range));
      change_ += local ? SizeOf(range) : MarkOf(range);
    }
    const absl::Duration busy = host_.pace * static_cast<double>(part.samples()) / 48;
    part.set_busy_seconds(absl::ToDoubleSeconds(busy));
    trained_at_ = host_.loop.now() + busy;
  }
  After(std::max(trained_at_ - host_.loop.now(), absl::ZeroDuration()), [this] {
    if (replica().plan().steps_together()) return Do(Replica::Exchange{});
    replica().OnTrained();
    Advance();
  });
}

void ReplicaShell::Do(const Replica::Exchange& /*exchange*/) {
  session_->activity = Activity::kWorking;
  host_.wire.changes[PlaceOf(replica().rank())] = change_;
  Poll([this] {
    sum_ = 0;
    for (int rank = 0; rank < attempt().participants_size(); ++rank) {
      const auto change = host_.wire.changes.find(PlaceOf(rank));
      if (change == host_.wire.changes.end()) return false;
      sum_ += change->second;
    }
    Commit();
    return true;
  });
}

void ReplicaShell::Commit() {
  if (host_.loop.Chance(host_.weather.task_failure)) return Abort("a collective failed");
  if (session_->work.gather && replica().rank() == 0) session_->spool = model_;
  replica().OnWork(session_->part, conditions());
  Advance();
}

void ReplicaShell::Abort(const char* cause) {
  session_->failed = attempt().number();
  replica().OnFailure(absl::UnavailableError(cause), {}, host_.loop.now());
  Advance();
}

void ReplicaShell::EndAttempt() {
  Require(session_->ended < attempt().number(), "an attempt ends once");
  session_->ended = attempt().number();
  WithdrawOffer();
}

void ReplicaShell::Do(const Replica::Apply& apply) {
  Require(session_->voted_for == attempt().number(),
          "a replica applies only what it has voted for");
  EndAttempt();
  if (apply.weight > 0) {
    if (host_.loop.Chance(host_.weather.task_failure / 10)) {
      ++host_.wire.tally["a commit was not applied"];
      return replica().OnFailure(absl::UnavailableError("the step failed"), {}, host_.loop.now());
    }
    model_ += sum_;
    change_ = 0;
  }
  const v1::MeshProgress& progress = replica().tracker().progress();
  const auto meaning = std::tuple(model_, progress.round(), progress.position().cursor());
  const v1::TaskRef& ref = session_->task.ref();
  const auto version = std::tuple(ref.job_id(), ref.generation_id(), progress.version().commits());
  Require(host_.wire.versions.try_emplace(version, meaning).first->second == meaning,
          "equal version, equal bytes");
}

void ReplicaShell::Do(const Replica::Drop& /*drop*/) { EndAttempt(); }

void ReplicaShell::Do(const Replica::Report& /*report*/) {
  session_->recorder->Report(replica().tracker().progress());
}

void ReplicaShell::Do(const Replica::Store& store) {
  std::optional<uint32_t> model;
  if (store.tensors) {
    model = replica().plan().sharded ? std::exchange(session_->spool, std::nullopt) : model_;
    Require(model.has_value(), "shards are gathered before they are stored");
  }
  session_->recorder->Store(store.state, model);
}

void ReplicaShell::Do(const Replica::End& end) {
  if (!end.status.ok()) {
    Require(absl::IsUnavailable(end.status), "a replica fails only for what may pass");
    ++host_.wire.tally["a replica gave up"];
    End();
    return host_.fail_task();
  }
  session_->activity = Activity::kEnding;
  session_->sent.reset();
  Cut({});
  Poll([this] {
    if (session_->recorder->storing()) return false;
    v1::TaskResult result;
    *result.mutable_ref() = session_->task.ref();
    End();
    host_.call(result.ref(), [result, &loop = host_.loop](Job& job) -> Action {
      job.Accept(result, nullptr, loop.now()).IgnoreError();
      return nullptr;
    });
    return true;
  });
}

}  // namespace regatta::simulation
