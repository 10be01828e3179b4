#include "worker/trainer/task_runner.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/agreement.h"
#include "common/job/traits.h"
#include "worker/data/site_floor.h"
#include "worker/trainer/recorder.h"
#include "worker/training/attach.h"
#include "worker/training/start.h"
#include "worker/training/state.h"

namespace regatta {
namespace {

// A long rest is taken in slices, so that it does not look like a stall.
constexpr absl::Duration kRestSlice = absl::Milliseconds(200);
// A call that is taken back after a longer wait may have been on a dead connection.
constexpr absl::Duration kLiveWait = absl::Seconds(1);

}  // namespace

TaskRunner::TaskRunner(DaemonLink& daemon) : daemon_(daemon) {}

void TaskRunner::Enter(std::string_view phase) { daemon_.Tick(phase_ = phase, progress_ = 0); }

absl::Status TaskRunner::Run(const DaemonLink::Work& work) {
  const v1::TaskRef& ref = work.assignment.task().ref();
  // A connection for tensors is slow to notice that its other end has gone, as it may have after
  // any upset.
  if (stub_ == nullptr || !last_task_ended_ || ref.generation_id() != last_task_.generation_id())
    stub_ = v1::HubService::NewStub(Dial(daemon_.config().coordinator(), Traffic::kTensors));
  last_task_ = ref;
  absl::Status status = Do(work);
  // A result can be accepted, and the next task given, before the answer to it arrives.
  last_task_ended_ =
      status.ok() || (absl::IsAborted(status) && MonotonicNow() - ticked_ < kLiveWait);
  return status;
}

bool TaskRunner::IsShortage(const absl::Status& failure) const {
  // Once it has loaded, Unavailable is about its peers.
  return (absl::IsResourceExhausted(failure) ||
          (absl::IsUnavailable(failure) && phase_ == "loading"));
}

std::vector<uint32_t> TaskRunner::IntactPrivateStates() const {
  return client_ == nullptr ? std::vector<uint32_t>() : client_->intact_states();
}

absl::Status TaskRunner::Do(const DaemonLink::Work& work) {
  const v1::Assignment& assignment = work.assignment;
  const v1::Task& task = assignment.task();
  HubClient hub(*stub_, task.ref(), *work.canceller, FromProto(assignment.job().timeouts().stall()),
                [this] {
                  ticked_ = MonotonicNow();
                  daemon_.Tick(phase_, progress_);
                });
  Enter("loading");
  RETURN_IF_ERROR(LoadData(assignment, hub));
  if (task.has_describe()) {
    v1::TaskResult result;
    *result.mutable_data() = workload_.PublicSummary();
    return hub.Submit(result, {});
  }
  // A restarted trainer may have found other files than the ones that it described.
  RETURN_IF_ERROR(CheckAgreement(assignment.job(), assignment.data(), workload_.summary));
  RETURN_IF_ERROR(CheckSameData(assignment.fingerprint(), workload_.summary.fingerprint()));
  if (task.has_initialize()) return Initialize(assignment, hub);
  if (learner_ == nullptr || learner_data_ != assignment.data().SerializeAsString()) {
    RETURN_IF_ERROR(BuildLearner(assignment));
  }
  if (task.has_replicate()) return Replicate(work, hub);
  if (task.has_score()) return ScoreClients(work, hub);
  RETURN_IF_ERROR(LoadModel(assignment, hub));
  if (task.has_train()) return TrainShard(work, hub);
  if (task.has_evaluate()) return EvaluateRange(work, hub);
  return absl::FailedPreconditionError("this worker does not know the task. Upgrade it.");
}

absl::Status TaskRunner::LoadData(const v1::Assignment& assignment, HubClient& hub) {
  const uint32_t slot = HasOwners(assignment.job()) ? assignment.slot() : 0;
  const v1::DataSummary* agreed = assignment.has_data() ? &assignment.data() : nullptr;
  // A job that goes back to its very start agrees on its data anew, by today's rules.
  const uint32_t format = agreed == nullptr ? kDataFormat : agreed->format();
  if (data_slot_ == slot && workload_.summary.format() == format) return absl::OkStatus();
  absl::StatusOr<Workload> loaded = LoadWorkload(
      assignment.job(), daemon_.config(), slot, [this] { daemon_.Tick(phase_); }, agreed);
  if (IsShortage(loaded.status())) return loaded.status();
  if (!loaded.ok()) return absl::FailedPreconditionError(loaded.status().message());
  if (assignment.job().model().has_torchscript()) {
    if (!daemon_.config().allow_torchscript())
      return absl::FailedPreconditionError("it runs TorchScript only with --allow-torchscript.");
    ASSIGN_OR_RETURN(loaded->module, hub.FetchModule());
  }
  workload_ = *std::move(loaded);
  data_slot_ = slot;
  // Both may have been another client's.
  learner_data_.clear();
  global_digest_.reset();
  return absl::OkStatus();
}

absl::Status TaskRunner::BuildLearner(const v1::Assignment& assignment) {
  rounds_.reset();
  replica_.reset();
  client_.reset();
  learner_.reset();
  RETURN_IF_ERROR(workload_.Adopt(assignment.data()));
  const v1::JobSpec& spec = workload_.spec;
  const internal::TrainerConfig& config = daemon_.config();
  ASSIGN_OR_RETURN(learner_, Learner::Create(spec, assignment.data(), config.device(),
                                             workload_.files(), assignment.slot()));
  learner_data_ = assignment.data().SerializeAsString();
  if (IsPersonalized(spec)) {
    RETURN_IF_ERROR(CheckId(assignment.job_id()));
    client_ = std::make_unique<Client>(workload_, *learner_, assignment.slot(),
                                       Path(config.private_dir()) / assignment.job_id());
  } else if (!IsMesh(spec)) {
    rounds_ = std::make_unique<HubRounds>(spec, *learner_);
  }
  return absl::OkStatus();
}

absl::Status TaskRunner::LoadModel(const v1::Assignment& assignment, HubClient& hub) {
  if (global_digest_ != assignment.task().model_digest()) {
    Enter("fetching");
    global_digest_.reset();
    global_.clear();
    ASSIGN_OR_RETURN(global_, hub.Fetch());
    global_digest_ = assignment.task().model_digest();
  }
  if (client_ != nullptr) return client_->Load(assignment.task(), global_);
  if (assignment.task().has_train()) rounds_->Begin(assignment.task().train().committed_samples());
  return Prefixed("the job's model does not fit this worker's",
                  LoadState(BundleOf(global_), rounds_->Travelling()));
}

absl::Status TaskRunner::Initialize(const v1::Assignment& assignment, HubClient& hub) {
  RETURN_IF_ERROR(BuildLearner(assignment));
  const v1::JobSpec& spec = assignment.job();
  const std::string source = "model.init_from " + Quoted(spec.model().init_from());
  std::optional<Bundle> given;
  if (spec.model().has_init_from()) {
    Enter("fetching");
    ASSIGN_OR_RETURN(const Path spool, SpoolFor(spec));
    ASSIGN_OR_RETURN(Bundle fetched, hub.Fetch(spool));
    given = NamedForModel(std::move(fetched), learner_->model_state());
  }
  ASSIGN_OR_RETURN(const Attachments attachments, AttachmentsOf(workload_));
  Enter("sending");
  if (!IsMesh(spec)) {
    if (given) RETURN_IF_ERROR(Prefixed(source, LoadState(*given, learner_->model_state())));
    ASSIGN_OR_RETURN(State start, client_ == nullptr ? rounds_->Start()
                                                     : client_->StartOfAll(assignment.data()));
    return hub.Submit({}, Attach(BundleOf(std::move(start)), attachments));
  }
  ReplicaState replica(spec, assignment.data(), *learner_);
  const absl::StatusOr<Bundle> beginning = replica.Beginning(given);
  return beginning.ok() ? hub.Submit({}, Attach(*beginning, attachments))
                        : Prefixed(source, beginning.status());
}

absl::StatusOr<Path> TaskRunner::SpoolFor(const v1::JobSpec& spec) const {
  if (!IsSharded(spec)) return Path();
  // A mesh takes no snapshots, and the daemon removes that file when the job ends.
  Path spool = daemon_.config().snapshot_path();
  RETURN_IF_ERROR(MakePrivateFolders(spool.parent_path()));
  return spool;
}

LoopControl TaskRunner::ControlFor(std::string_view phase, const Canceller& canceller) {
  Enter(phase);
  return {.duty_cycle = daemon_.config().duty_cycle(),
          .on_batch = [this, &canceller](double progress, absl::Duration rest) {
            daemon_.Tick(phase_, progress_ = progress);
            for (; rest > absl::ZeroDuration() && canceller.Pause(std::min(rest, kRestSlice));
                 rest -= kRestSlice) {
              daemon_.Tick(phase_, progress_);
            }
            return canceller.cancelled() ? absl::AbortedError("the task was taken back.")
                                         : absl::OkStatus();
          }};
}

absl::Status TaskRunner::TrainShard(const DaemonLink::Work& work, HubClient& hub) {
  const v1::JobSpec& spec = work.assignment.job();
  const v1::Task::Train& task = work.assignment.task().train();
  SampleSource source(spec, workload_.data.train, SharesOneStream(spec) ? 0 : task.shard());
  BatchPlan plan = FixedPlan(spec, task.from_round(), task.round(), source.stream.epoch_size());
  if (IsBalanced(spec)) {
    plan = LeasedPlan(spec.batch_size(), [&](uint32_t sequence) { return hub.Lease(sequence); });
  } else if (SharesOneStream(spec)) {
    plan = RangesPlan({task.ranges().begin(), task.ranges().end()}, spec.batch_size());
  }
  const Path snapshot = daemon_.config().snapshot_path();
  ASSIGN_OR_RETURN(
      v1::TaskResult result,
      Train(*learner_,
            {.source = source,
             .plan = std::move(plan),
             .steps = StepsOf(spec, {work.assignment.data().train_samples(), task.from_round()},
                              task.round(), source.stream.epoch_size()),
             .snapshot_path = snapshot,
             .snapshot_key = absl::StrCat(work.assignment.job_id(), "/",
                                          workload_.summary.fingerprint(), "/", task.resume_key()),
             .step = client_ == nullptr ? nullptr : client_->BeginRound()},
            ControlFor("training", *work.canceller)));
  if (!SharesOneStream(spec)) result.set_shard_samples(source.stream.epoch_size());
  State update;
  if (result.samples() > 0) {
    ASSIGN_OR_RETURN(
        update,
        client_ == nullptr
            ? rounds_->Finish(global_)
            : client_->FinishRound(task.round(), ControlFor("scoring", *work.canceller), result));
  }
  Enter("sending");
  absl::Status sent = hub.Submit(result, BundleOf(std::move(update)));
  // After a rejection, the next try must not start from what was rejected.
  if (absl::IsInvalidArgument(sent)) Discard(snapshot);
  return sent;
}

absl::Status TaskRunner::ScoreClients(const DaemonLink::Work& work, HubClient& hub) {
  Enter("fetching");
  ASSIGN_OR_RETURN(const Path spool, client_->Spool());
  ASSIGN_OR_RETURN(const Bundle snapshot, hub.Fetch(spool));
  ASSIGN_OR_RETURN(
      const v1::TaskResult result,
      client_->Score(work.assignment.task(), snapshot, ControlFor("scoring", *work.canceller)));
  return hub.Submit(result, {});
}

absl::Status TaskRunner::EvaluateRange(const DaemonLink::Work& work, HubClient& hub) {
  const v1::Task::Evaluate& task = work.assignment.task().evaluate();
  if (client_ != nullptr && task.round() > 0)
    RETURN_IF_ERROR(client_->WriteOwnModel(work.assignment.task()));
  ASSIGN_OR_RETURN(const v1::TaskResult result,
                   Evaluate(*learner_, {workload_.data.test, task.range()},
                            ControlFor("evaluating", *work.canceller)));
  return hub.Submit(result, {});
}

absl::Status TaskRunner::Replicate(const DaemonLink::Work& work, HubClient& hub) {
  const v1::Assignment& assignment = work.assignment;
  const internal::TrainerConfig& config = daemon_.config();
  RETURN_IF_ERROR(CheckShareOfSteps(assignment.job(), assignment.data(),
                                    workload_.data.train.size(), config.min_rows()));
  if (beacon_ == nullptr) {
    ASSIGN_OR_RETURN(beacon_, Beacon::Open(config.advertise(), work.lighthouse));
  }
  if (replica_ == nullptr) {
    replica_ = std::make_unique<ReplicaState>(assignment.job(), assignment.data(), *learner_);
  }
  ASSIGN_OR_RETURN(const Path spool, SpoolFor(assignment.job()));
  Recorder recorder(*stub_, hub, assignment.task(), spool);
  RETURN_IF_ERROR(RunReplica(*replica_, {.assignment = assignment,
                                         .worker = config.worker(),
                                         .incarnation = config.incarnation(),
                                         .lighthouse = work.lighthouse,
                                         .beacon = beacon_->address(),
                                         .gpu = config.device().uuid(),
                                         .spool = spool,
                                         .data = workload_.data,
                                         .archive = recorder,
                                         .control = ControlFor("joining", *work.canceller),
                                         .enter = [this](std::string_view phase) { Enter(phase); },
                                         .draining = [this] { return daemon_.draining(); },
                                         .pausing = [this] { return daemon_.pausing(); }}));
  do {
    Enter("sending");
  } while (recorder.storing() && work.canceller->Pause(kRetryPause));
  return hub.Submit({}, {});
}

}  // namespace regatta
