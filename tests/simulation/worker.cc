#include "tests/simulation/worker.h"

#include "absl/strings/str_cat.h"
#include "common/job/traits.h"
#include "common/tensor/stream.h"

namespace regatta::simulation {

void Worker::Start() {
  Boot(process);
  incarnation_ = around_.loop.random().Next() | 1;
  v1::WorkerInfo self;
  self.set_id(id_);
  self.set_incarnation(incarnation_);
  agent_ = Agent(self, {});
  around_.loop.Every(kTick, process, [this] { Tick(); });
}

void Worker::Kill() {
  for (const auto& connection : {session_, heartbeat_}) {
    if (connection != nullptr) connection->Close({});
  }
  DropReplica();
  process.up = false;
}

void Worker::DropReplica() {
  if (replica_ != nullptr) std::exchange(replica_, nullptr)->End();
}

void Worker::KillTrainer() {
  if (!process.up || replica_ == nullptr) return;
  DropReplica();
  FailReplicateTask();
}

void Worker::FailReplicateTask() {
  v1::TaskFailure failure;
  *failure.mutable_ref() = agent_.TaskInHand();
  if (!agent_.assignment().task().has_replicate() || !agent_.NoteFailure(failure)) return;
  Call(failure.ref(), [failure](Job& job) -> Action {
    job.OnFailure(failure);
    return nullptr;
  });
}

void Worker::Cut(bool from_lighthouse, bool from_coordinator, absl::Duration duration) {
  const auto cut = [&](const std::shared_ptr<Connection>& connection, absl::Time& until) {
    until = around_.loop.now() + duration;
    if (connection != nullptr) connection->Close(around_.loop.Within(3 * kTimeout));
  };
  if (from_lighthouse) cut(heartbeat_, lighthouse_cut_until_);
  if (from_lighthouse && replica_ != nullptr) replica_->Cut(around_.loop.Within(3 * kTimeout));
  if (from_coordinator) cut(session_, coordinator_cut_until_);
}

void Worker::Tick() {
  const absl::Time now = around_.loop.now();
  if (now >= coordinator_cut_until_ && (session_ == nullptr || !session_->open())) Attend();
  if (now < lighthouse_cut_until_) return;
  if (heartbeat_ == nullptr || !heartbeat_->open()) {
    heartbeat_ = std::make_shared<Connection>(around_.loop, process, around_.lighthouse.process);
    stream_ = around_.lighthouse.Accept();
    heartbeat_->on_close = [this, stream = stream_] {
      around_.lighthouse.Update(
          [&](Membership& m) { m.Disconnect(id_, stream, around_.loop.now()); });
    };
  }
  Beat();
  if (replica_ != nullptr) replica_->Tick();
}

void Worker::Beat() {
  if (heartbeat_ == nullptr) return;
  heartbeat_->ToServer([this, member = agent_.Claim(), stream = stream_] {
    // A refused twin keeps trying, which is harder on the others than its exit would be.
    around_.lighthouse.Update(
        [&](Membership& m) { m.Heartbeat(member, stream, around_.loop.now()).IgnoreError(); });
  });
}

void Worker::Attend() {
  v1::AttendRequest request;
  request.mutable_worker()->set_id(id_);
  request.mutable_worker()->set_incarnation(incarnation_);
  static const std::vector<std::string> kCapabilities = KnownCapabilities();
  request.mutable_worker()->mutable_capabilities()->Assign(kCapabilities.begin(),
                                                           kCapabilities.end());
  request.set_job_id(agent_.assignment().job_id());
  request.set_slot(agent_.assignment().slot());
  Coordinator& coordinator = around_.coordinator;
  session_ = std::make_shared<Connection>(around_.loop, process, coordinator.process);
  session_->on_close = [this, &coordinator, incarnation = incarnation_] {
    coordinator.Update([&](Cluster& cluster) { cluster.Detach(incarnation, around_.loop.now()); });
  };
  session_->ToServer([this, &coordinator, request, connection = session_] {
    coordinator.Attend(request, connection,
                       [this, own = connection.get()](const v1::Assignment& next) {
                         if (own == session_.get()) Follow(next);
                       });
  });
}

void Worker::Follow(const v1::Assignment& assignment) {
  const bool new_task = assignment.has_task() && !Wanted(assignment.task().ref());
  v1::AttendResponse response;
  *response.mutable_assignment() = assignment;
  if (replica_ != nullptr && !Wanted(assignment.task().ref())) replica_->End();
  const std::optional<Agent::Change> change = agent_.Follow(response);
  if (!change) return;
  if (change->trainer || assignment.task().has_initialize()) DropReplica();
  if (replica_ != nullptr) replica_->Heed(assignment);
  Beat();
  if (!agent_.ReasonToExit(/*has_coordinator=*/true, around_.loop.now()).empty()) {
    Kill();
  } else if (new_task && assignment.task().has_replicate()) {
    Replicate();
  } else if (new_task) {
    Begin(assignment.task());
  }
}

bool Worker::Wanted(const v1::TaskRef& ref) const {
  return SameTask(agent_.assignment().task().ref(), ref);
}

void Worker::Call(const v1::TaskRef& ref, const std::function<Action(Job&)>& call) {
  if (!Wanted(ref)) return;
  EventLoop& loop = around_.loop;
  const auto answered = std::make_shared<bool>(false);
  const auto deliver = [this, &loop, ref, call, answered, life = process.life] {
    Action answer;
    around_.coordinator.UpdateJob(ref.job_id(), [&](Job& job) { answer = call(job); });
    if (process.life != life || loop.Chance(around_.weather.loss)) return;
    loop.After(loop.Within(absl::Milliseconds(30)), process, [answer, answered] {
      if (!std::exchange(*answered, true) && answer) answer();
    });
  };
  if (loop.now() >= coordinator_cut_until_ && !loop.Chance(around_.weather.loss)) {
    loop.After(loop.Within(absl::Milliseconds(30)), around_.coordinator.process, deliver);
  }
  // A copy that turns up much later, perhaps at the next coordinator.
  if (loop.Chance(around_.weather.duplication)) {
    loop.After(loop.Within(3 * kTimeout),
               [this, &loop, deliver] { loop.After({}, around_.coordinator.process, deliver); });
  }
  loop.After(2 * kTick, process, [this, ref, call, answered] {
    if (!std::exchange(*answered, true)) Call(ref, call);
  });
}

std::optional<uint32_t> Worker::ReadLatest(Job& job) {
  const auto& rounds = around_.disk.jobs[job.id()].rounds;
  if (rounds.empty()) return 0;
  if (!rounds.back().damaged) return rounds.back().progress.digest();
  job.OnDiskError(job.record().generation(), absl::DataLossError("damaged"), 0, around_.loop.now());
  return std::nullopt;
}

void Worker::Replicate() {
  if (replica_ == nullptr) {
    replica_ = std::make_shared<ReplicaShell>(MeshHost{
        around_.loop, process, around_.lighthouse, around_.weather, around_.wire, id_, incarnation_,
        pace_, std::bind_front(&Worker::Call, this), std::bind_front(&Worker::ReadLatest, this),
        std::bind_front(&Worker::FailReplicateTask, this)});
  }
  replica_->Begin(agent_.assignment());
}

void Worker::UsePrivateStates(const v1::Task& task) {
  std::set<uint32_t>& stored = around_.disk.private_states[task.ref().job_id() + id_];
  const auto& names = task.private_states();
  Require(names.empty() || stored.contains(*names.rbegin()),
          "a client has the private state that its task names");
  if (!task.has_train()) return;
  // With a backup about, a job may go back further than its kept rounds.
  if (!around_.disk.backup)
    std::erase_if(stored, [&](uint32_t name) { return std::ranges::count(names, name) == 0; });
  stored.insert(Trained(task.model_digest(), task.train().round(), task.train().shard()));
}

void Worker::Begin(const v1::Task& task) {
  Call(task.ref(), [this, task](Job& job) -> Action {
    if (!job.FindTask(task.ref()).ok()) return nullptr;
    if (!task.has_describe() && !ReadLatest(job)) return nullptr;
    if (job.plan().personalized() && !task.has_describe()) UsePrivateStates(task);
    if (task.has_train()) {
      const uint64_t rows =
          job.plan().one_stream ? kSamples : kSamples / job.spec().workers().count();
      return [this, task, rows, plan = job.plan()] {
        if (Wanted(task.ref())) Train(task, Round(plan, task.train(), rows));
      };
    }
    if (task.has_finish()) {
      const Progress& stored = around_.disk.jobs[job.id()].rounds.back().progress;
      Require(task.model_digest() == stored.digest() && stored.eval().round() == stored.round(),
              "a script finishes on the last round, once that is stored and evaluated");
    }
    const v1::SampleRange& range = task.evaluate().range();
    v1::TaskResult result;
    result.set_samples(std::min(range.end(), kTestSamples) - range.begin());
    return [this, task, result] {
      around_.loop.After(around_.loop.Within(pace_), process,
                         [this, task, result] { Finish(task, result); });
    };
  });
}

void Worker::Train(const v1::Task& task, Round round) {
  const uint64_t before = round.Result().samples();
  while (round.Next()) {
  }
  const absl::Duration work =
      IsBalanced(agent_.assignment().job())
          ? pace_ * static_cast<double>(round.Result().samples() - before) / 48
          : around_.loop.Within(pace_);
  around_.loop.After(work, process, [=, this] {
    const std::optional<uint32_t> sequence = round.WantedLease();
    if (!sequence) return Finish(task, round.Result());
    v1::LeaseRequest request;
    *request.mutable_ref() = task.ref();
    request.set_sequence(*sequence);
    Call(task.ref(), [=, this](Job& job) -> Action {
      const absl::StatusOr<v1::LeaseResponse> lease = job.Lease(request, around_.loop.now());
      Require(lease.ok() || absl::IsAborted(lease.status()), "a lease in turn is not refused");
      if (!lease.ok()) return nullptr;
      Round leased = round;
      leased.OnLease(*lease);
      return [=, this] { Train(task, leased); };
    });
  });
}

void Worker::Finish(const v1::Task& task, v1::TaskResult result) {
  *result.mutable_ref() = task.ref();
  result.set_samples_per_second(24 / absl::ToDoubleSeconds(pace_));
  result.mutable_data()->set_train_samples(kSamples);
  result.mutable_data()->set_test_samples(kTestSamples);
  result.set_private_state(
      Trained(task.model_digest(), task.train().round(), task.train().shard()));
  result.mutable_losses()->Assign(task.score().clients().begin(), task.score().clients().end());
  Upload upload;
  if (task.has_train() || task.has_initialize()) {
    upload = std::make_shared<std::string>(
        absl::StrCat(Trained(task.model_digest(), task.train().round(), task.train().shard())));
  }
  const bool fails = around_.loop.Chance(around_.weather.task_failure);
  const bool crashes = fails && around_.loop.Chance(0.5);
  const auto first_answer = std::make_shared<std::optional<absl::Status>>();
  Call(task.ref(), [=, this](Job& job) -> Action {
    const absl::Time now = around_.loop.now();
    if (crashes) {
      v1::TaskFailure failure;
      *failure.mutable_ref() = task.ref();
      job.OnFailure(failure);
      return nullptr;
    }
    std::optional<absl::Status> answer = job.Screen(task.ref(), now);
    if (!answer && upload != nullptr && around_.disk.full) {
      job.OnDiskError(task.ref().generation(), absl::ResourceExhaustedError("no space left"), 0,
                      now);
      return nullptr;
    }
    if (!answer) {
      answer = fails ? job.Reject(task.ref(), Refusal(Rejection::kNonFinite, "NaN"), now)
                     : job.Accept(result, upload, now);
      Require(answer->ok() || fails, "a sound result is accepted");
      Require(!std::exchange(*first_answer, answer), "a result is judged once");
    }
    Require(absl::IsAborted(*answer) || answer == *first_answer,
            "a repeat gets the original answer");
    return nullptr;
  });
}

}  // namespace regatta::simulation
