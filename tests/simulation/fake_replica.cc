#include "tests/simulation/fake_replica.h"

#include "absl/strings/str_cat.h"

namespace regatta::simulation {

void FakeReplica::Begin(const v1::Assignment& assignment) {
  End();
  task_ = assignment;
  const v1::Task::Replicate& orders = assignment.task().replicate();
  if (IsSharded(assignment.job()) || (course_ && !course_->Suits(assignment))) course_.reset();
  stored_round_ = orders.checkpoint().round();
  request_.Clear();
  request_.set_job_id(assignment.job_id());
  request_.set_term(orders.term());
  request_.set_quorum_key(assignment.quorum_key());
  *request_.mutable_checkpoint() = orders.checkpoint().version();
  request_.set_keep_deals(!StepsTogether(assignment.job()));
  request_.set_sharded(IsSharded(assignment.job()));
  request_.mutable_replica()->set_worker(host_.worker);
  request_.mutable_replica()->set_incarnation(host_.incarnation);
  request_.mutable_replica()->set_slot(assignment.slot());
  if (course_) *request_.mutable_version() = course_->progress().version();
}

void FakeReplica::End() {
  Cut({});
  task_.reset();
  heard_.Clear();
  ++turn_;
}

void FakeReplica::Cut(absl::Duration notice) {
  if (connection_ != nullptr) std::exchange(connection_, nullptr)->Close(notice);
}

void FakeReplica::Tick() {
  if (task_ && pausing_ && !request_.sharded()) StoreForPause();
  if (task_ && (draining_ || pausing_) && !heard_.has_attempt()) Leave();
  if (!task_ || (connection_ != nullptr && connection_->open())) return;
  connection_ = std::make_shared<Connection>(host_.loop, host_.process, host_.lighthouse.process);
  stream_ = {QuorumName(request_.job_id(), request_.quorum_key()), request_.term(), host_.worker,
             host_.lighthouse.Accept()};
  connection_->on_close = [&to = host_.lighthouse, stream = stream_] { to.Hangup(stream); };
  Send();
}

void FakeReplica::Send() {
  if (connection_ == nullptr) return;
  const auto on_response = [weak = weak_from_this(),
                            number = stream_.number](const v1::ReplicateResponse& response) {
    const std::shared_ptr<FakeReplica> self = weak.lock();
    if (self && self->connection_ && self->stream_.number == number) self->OnResponse(response);
  };
  connection_->ToServer([&to = host_.lighthouse, stream = stream_, request = request_,
                         connection = connection_,
                         on_response] { to.Hear(stream, request, connection, on_response); });
}

void FakeReplica::OnResponse(const v1::ReplicateResponse& response) {
  if (response.over()) Cut({});
  if (response.attempt().number() == attempt().number()) {
    heard_ = response;
    return;
  }
  if (heard_.has_attempt() && response.verdict().attempt() == attempt().number()) {
    Commit(response.verdict());
  }
  if (!task_) return;
  ++turn_;
  heard_ = response;
  if (heard_.has_attempt()) Heal();
}

Action FakeReplica::WhileOpen(Action action) {
  return [weak = weak_from_this(), turn = turn_, action = std::move(action)] {
    if (const auto self = weak.lock(); self && self->turn_ == turn) action();
  };
}

void FakeReplica::Poll(const std::function<bool()>& done) {
  if (!done()) host_.loop.After(kTick / 4, host_.process, WhileOpen([=, this] { Poll(done); }));
}

void FakeReplica::Heal() {
  const auto& all = attempt().participants();
  for (int rank = 0; rank < all.size(); ++rank) {
    if (all[rank].replica().worker() == host_.worker) rank_ = rank;
  }
  for (int rank = 0; rank < all.size(); ++rank) {
    if (all[rank].has_from_rank() && std::cmp_equal(all[rank].from_rank(), rank_)) {
      host_.wire.heals[PlaceOf(rank)] = {course_.value().state(), model_};
    }
  }
  Require(!request_.sharded() || (attempt().number() == 1 ? all[rank_].has_from_checkpoint()
                                                          : all[rank_].heal_case() == 0),
          "shards come from the checkpoint, once in a term");
  if (all[rank_].has_from_checkpoint()) {
    const v1::Task task = task_.value().task();
    const Action load = WhileOpen([this, task] {
      if (task.replicate().checkpoint().round() > 0) ++host_.wire.tally["a mesh rolled back"];
      Load({ProgressTracker::StateAt(task.replicate().checkpoint()), task.model_digest()});
    });
    host_.call(task.ref(), [task, load, read = host_.read_checkpoint](Job& job) {
      return job.FindTask(task.ref()).ok() && read(job) == task.model_digest() ? load : nullptr;
    });
  } else if (all[rank_].has_from_rank()) {
    Poll([this] {
      const auto sent = host_.wire.heals.extract(PlaceOf(rank_));
      if (sent.empty()) return false;
      ++host_.wire.tally["a replica healed"];
      Load(sent.mapped());
      return true;
    });
  } else {
    Work();
  }
}

void FakeReplica::Load(const Snapshot& snapshot) {
  course_.emplace(task_.value().job(), task_.value().data(), snapshot.course);
  model_ = snapshot.model;
  *request_.mutable_version() = course_->progress().version();
  Send();
  Work();
}

void FakeReplica::Work() {
  // It gave its last attempt up, as its stream was refused, before it heard that it had committed.
  if (course_ && request_.vote().has_contribution() &&
      course_->progress().version().commits() + 1 == attempt().version().commits()) {
    request_.mutable_vote()->Clear();
    request_.mutable_vote()->set_attempt(attempt().number());
    return Send();
  }
  Require(course_ && OrderOf(course_->progress().version()) == OrderOf(attempt().version()),
          "every participant starts from the attempt's version");
  Require(
      std::cmp_greater_equal(attempt().participants_size(), task_.value().job().workers().min()),
      "an attempt has at least `min` participants");
  const ProgressTracker& course = course_.value();
  v1::Contribution part;
  if (course.Disbands()) {
    ++host_.wire.tally["shards were dealt anew"];
    request_.mutable_vote()->Clear();
    request_.mutable_vote()->set_attempt(attempt().number());
    Send();
    if (draining_ || pausing_) Leave();
    return;
  }
  if (course.reviewing()) {
    const v1::SampleRange range = course.TestShareOf(attempt(), rank_);
    part.set_samples(std::min(range.end(), kTestSamples) - range.begin());
    part.set_digest(model_);
    host_.loop.After(kTick / 4, host_.process, WhileOpen([=, this] { Vote(part); }));
    return;
  }
  uint32_t change = 0;
  const bool local = IsLocal(task_.value().job());
  for (const auto& range :
       local ? Ranges{MakeRange(0, 24)} : course.ShareOf(attempt(), host_.worker)) {
    part.set_samples(part.samples() + SizeOf(range));
    change += local ? SizeOf(range) : MarkOf(range);
  }
  const bool kept = request_.trained_deal() == attempt().deal();
  if (kept) ++host_.wire.tally["work outlived an aborted attempt"];
  const absl::Duration busy = host_.pace * static_cast<double>(part.samples()) / 48;
  part.set_busy_seconds(absl::ToDoubleSeconds(busy));
  host_.loop.After(kept ? absl::ZeroDuration() : busy, host_.process, WhileOpen([=, this] {
                     request_.set_trained_deal(attempt().deal());
                     Send();
                     host_.wire.changes[PlaceOf(rank_)] = change;
                     Poll([=, this] {
                       sum_ = 0;
                       for (int rank = 0; rank < attempt().participants_size(); ++rank) {
                         if (!host_.wire.changes.contains(PlaceOf(rank))) return false;
                         sum_ += host_.wire.changes[PlaceOf(rank)];
                       }
                       if (attempt().trained()) Vote(part);
                       return attempt().trained();
                     });
                   }));
}

void FakeReplica::Vote(v1::Contribution part) {
  part.set_wants_checkpoint(course_.value().CheckpointIsLate() || draining_ || pausing_);
  part.set_leaving(draining_ || pausing_);
  part.set_pausing(pausing_ && course_.value().state().evaluation_due());
  part.set_checkpoint_round(stored_round_);
  request_.mutable_vote()->set_attempt(attempt().number());
  *request_.mutable_vote()->mutable_contribution() = std::move(part);
  // As after a failed collective.
  if (host_.loop.Chance(0.02)) request_.mutable_vote()->clear_contribution();
  Send();
}

void FakeReplica::Commit(const v1::Verdict& verdict) {
  Require(request_.vote().attempt() == verdict.attempt() && request_.vote().has_contribution(),
          "nothing commits without every participant's vote");
  ProgressTracker& course = course_.value();
  if (!course.reviewing()) model_ += sum_;
  const bool checkpoint = course.Commit(attempt(), verdict, host_.pace, host_.loop.now());
  *request_.mutable_version() = verdict.version();
  const auto meaning =
      std::tuple(model_, course.progress().round(), course.progress().position().cursor());
  const auto version = std::tuple(request_.job_id(), task_.value().task().ref().generation_id(),
                                  verdict.version().commits());
  Require(host_.wire.versions.try_emplace(version, meaning).first->second == meaning,
          "equal version, equal bytes");
  if (rank_ == 0) Record(checkpoint && stored_round_ < course.progress().round());
  if (checkpoint && draining_ && !request_.sharded()) Leave();
}

void FakeReplica::StoreForPause() {
  if (!course_) return Leave();
  course_->CloseLine();
  v1::TaskResult result;
  *result.mutable_ref() = task_.value().task().ref();
  v1::RecordRequest request;
  *request.mutable_ref() = result.ref();
  *request.mutable_progress() = course_->progress();
  request.mutable_progress()->set_paused(true);
  *request.mutable_metrics() = course_->state().lines();
  const Upload upload = std::make_shared<std::string>(absl::StrCat(model_));
  End();
  SendUntilStored(host_, request, upload, result);
}

void FakeReplica::SendUntilStored(const Host& host, const v1::RecordRequest& request,
                                  const Upload& upload, const v1::TaskResult& result) {
  host.call(request.ref(), [=](Job& job) -> Action {
    const absl::Status status = job.Record(request, upload, host.loop.now());
    Require(!absl::IsInvalidArgument(status), "a sound checkpoint is accepted");
    if (absl::IsUnavailable(status)) return [=] { SendUntilStored(host, request, upload, result); };
    if (status.ok()) ++host.wire.tally["a mesh was stored for a pause"];
    job.Accept(result, nullptr, host.loop.now()).IgnoreError();
    return nullptr;
  });
}

void FakeReplica::Record(bool checkpoint) {
  v1::RecordRequest request;
  *request.mutable_ref() = task_.value().task().ref();
  *request.mutable_progress() = course_.value().progress();
  if (checkpoint) *request.mutable_metrics() = course_.value().state().lines();
  const Upload upload = checkpoint ? std::make_shared<std::string>(absl::StrCat(model_)) : nullptr;
  host_.call(request.ref(), [=, &loop = host_.loop, weak = weak_from_this()](Job& job) -> Action {
    const absl::Status status = job.Record(request, upload, loop.now());
    Require(!absl::IsInvalidArgument(status), "a sound checkpoint is accepted");
    if (!status.ok()) return nullptr;
    return [weak, ref = request.ref(), stored = job.progress().value().round()] {
      const std::shared_ptr<FakeReplica> self = weak.lock();
      if (self && self->task_ && SameTask(self->task_->task().ref(), ref)) {
        self->stored_round_ = std::max(self->stored_round_, stored);
      }
    };
  });
}

void FakeReplica::Leave() {
  v1::TaskResult result;
  *result.mutable_ref() = task_.value().task().ref();
  End();
  host_.call(result.ref(), [result, &loop = host_.loop](Job& job) -> Action {
    job.Accept(result, nullptr, loop.now()).IgnoreError();
    return nullptr;
  });
}

}  // namespace regatta::simulation
