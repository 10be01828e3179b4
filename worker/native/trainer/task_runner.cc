#include "worker/native/trainer/task_runner.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/row_floor.h"
#include "worker/native/data/site_floor.h"
#include "worker/native/text/withheld.h"
#include "worker/native/trainer/transfers.h"
#include "worker/native/training/attach.h"
#include "worker/native/training/start.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

// A job that hides its data under `privacy` learns neither which row is at fault, nor in what way.
std::string_view TellLoadError(const v1::JobSpec& job, std::string_view error) {
  const bool of_a_row = absl::StrContains(error, kWithheld) || absl::StrContains(error, ": line ");
  if (!HidesData(job) || !DataIsWithheld() || !of_a_row) return error;
  return "the site's data does not suit the job, as when a column is misnamed or a list of "
         "categories or classes lacks a value. With privacy, a site tells no more. Run "
         "`worker describe` with the job at the site.";
}

}  // namespace

bool TaskRunner::IsShortage(const absl::Status& failure) const {
  // After the loading phase, Unavailable is about the peers, and is no shortage.
  return (absl::IsResourceExhausted(failure) ||
          (absl::IsUnavailable(failure) && session_.phase() == "loading"));
}

std::vector<uint32_t> TaskRunner::IntactPrivateStates() const {
  return client_ == nullptr ? std::vector<uint32_t>() : client_->intact_states();
}

absl::Status TaskRunner::Run() {
  const v1::Assignment& assignment = session_.assignment();
  const v1::Task& task = assignment.task();
  session_.Enter("loading");
  RETURN_IF_ERROR(LoadData());
  if (task.has_describe()) {
    v1::TaskResult result;
    *result.mutable_data() = workload_.PublicSummary();
    return session_.Commit(result);
  }
  // A restarted trainer may have found other files than the ones that it described.
  RETURN_IF_ERROR(session_.CheckData(workload_.summary));
  if (task.has_initialize()) return Initialize();
  if (learner_ == nullptr || learner_data_ != assignment.data().SerializeAsString()) {
    RETURN_IF_ERROR(BuildLearner());
  }
  if (task.has_replicate()) return Replicate();
  if (task.has_score()) return ScoreClients();
  RETURN_IF_ERROR(LoadModel());
  if (task.has_train()) return TrainShard();
  if (task.has_evaluate()) return EvaluateRange();
  return absl::FailedPreconditionError("this worker does not know the task. Upgrade it.");
}

absl::Status TaskRunner::LoadData() {
  const v1::Assignment& assignment = session_.assignment();
  const uint32_t slot = session_.plan().has_owners ? assignment.slot() : 0;
  const v1::DataSummary* agreed = assignment.has_data() ? &assignment.data() : nullptr;
  // A job that goes back to its very start agrees on its data anew, under the current data format.
  const uint32_t format = agreed == nullptr ? kDataFormat : agreed->format();
  if (data_slot_ == slot && workload_.summary.format() == format) return absl::OkStatus();
  absl::StatusOr<Workload> loaded =
      LoadWorkload(assignment.job(), config(), slot, [this] { session_.Tick(); }, agreed);
  if (IsShortage(loaded.status())) return loaded.status();
  if (!loaded.ok())
    return absl::FailedPreconditionError(
        TellLoadError(assignment.job(), loaded.status().message()));
  if (assignment.job().model().has_torchscript()) {
    if (!config().allow_torchscript())
      return absl::FailedPreconditionError("it runs TorchScript only with --allow-torchscript.");
    ASSIGN_OR_RETURN(HostTensors files, session_.FetchFiles());
    loaded->module = std::move(files.values[0]);
  }
  workload_ = *std::move(loaded);
  data_slot_ = slot;
  // The learner and the fetched model may have been another client's.
  learner_data_.clear();
  global_digest_.reset();
  return absl::OkStatus();
}

absl::Status TaskRunner::BuildLearner() {
  const v1::Assignment& assignment = session_.assignment();
  split_.reset();
  sources_.clear();
  rounds_.reset();
  replica_.reset();
  mesh_.held.reset();
  client_.reset();
  learner_.reset();
  RETURN_IF_ERROR(workload_.Adopt(assignment.data()));
  const v1::JobSpec& spec = workload_.spec;
  ASSIGN_OR_RETURN(learner_, Learner::Create(spec, assignment.data(), config().device(),
                                             workload_.files(), assignment.slot()));
  learner_data_ = assignment.data().SerializeAsString();
  if (session_.plan().personalized()) {
    RETURN_IF_ERROR(CheckId(assignment.job_id()));
    client_ = std::make_unique<Client>(workload_, *learner_, assignment.slot(),
                                       session_.private_folder());
  } else if (!session_.plan().mesh) {
    rounds_ = std::make_unique<HubRounds>(session_.plan(), *learner_);
  }
  return absl::OkStatus();
}

absl::Status TaskRunner::LoadModel() {
  const v1::Assignment& assignment = session_.assignment();
  if (global_digest_ != assignment.task().model_digest()) {
    session_.Enter("fetching");
    global_digest_.reset();
    global_.clear();
    ASSIGN_OR_RETURN(global_, FetchState(session_));
    global_digest_ = assignment.task().model_digest();
  }
  if (client_ != nullptr) return client_->Load(assignment.task(), global_);
  if (assignment.task().has_train()) rounds_->Begin(assignment.task().train().committed_samples());
  return Prefixed("the job's model does not fit this worker's",
                  LoadState(BundleOf(global_), rounds_->Travelling()));
}

absl::Status TaskRunner::Initialize() {
  const v1::Assignment& assignment = session_.assignment();
  RETURN_IF_ERROR(BuildLearner());
  const v1::JobSpec& spec = assignment.job();
  const std::string source = "model.init_from " + Quoted(spec.model().init_from());
  std::optional<Bundle> given;
  if (spec.model().has_init_from()) {
    session_.Enter("fetching");
    ASSIGN_OR_RETURN(const Path spool, SpoolOf(session_));
    ASSIGN_OR_RETURN(Bundle fetched, FetchBundle(session_, spool));
    given = NamedForModel(std::move(fetched), learner_->model_state());
  }
  ASSIGN_OR_RETURN(const Attachments attachments, AttachmentsOf(workload_));
  session_.Enter("sending");
  if (!session_.plan().mesh) {
    if (given) RETURN_IF_ERROR(Prefixed(source, LoadState(*given, learner_->model_state())));
    ASSIGN_OR_RETURN(State start, client_ == nullptr ? rounds_->Start()
                                                     : client_->StartOfAll(assignment.data()));
    return CommitBundle(session_, {}, Attach(BundleOf(std::move(start)), attachments));
  }
  NativeReplica replica(session_.plan(), *learner_, workload_.data);
  const absl::StatusOr<Bundle> beginning = replica.Beginning(given);
  return beginning.ok() ? CommitBundle(session_, {}, Attach(*beginning, attachments))
                        : Prefixed(source, beginning.status());
}

LoopControl TaskRunner::ControlFor(std::string_view phase) {
  session_.Enter(phase);
  return {.duty_cycle = config().duty_cycle(),
          .on_batch = [this](double progress,
                             absl::Duration rest) { return session_.Rest(rest, progress); },
          .min_rows = HasFloor(session_.job()) ? config().min_rows() : 0};
}

SampleSource& TaskRunner::SourceOfShard(uint32_t shard) {
  const Samples& all = workload_.data.train;
  const ShardSplit& split =
      split_ ? *split_ : split_.emplace(session_.plan(), all.size(), all.labels);
  SampleSource& source =
      sources_.try_emplace(shard, session_.plan(), all, split, shard).first->second;
  source.last_begin.reset();
  return source;
}

absl::Status TaskRunner::TrainShard() {
  const Plan& plan = session_.plan();
  const v1::Task::Train& task = session_.task().train();
  SampleSource& source = SourceOfShard(plan.one_stream ? 0 : task.shard());
  Round round(plan, task, source.stream.epoch_size());
  const Path snapshot = config().snapshot_path();
  ASSIGN_OR_RETURN(
      v1::TaskResult result,
      Train(
          *learner_,
          {.source = source,
           .plan = [&] { return session_.NextBatch(round); },
           .steps = StepsOf(plan, {session_.assignment().data().train_samples(), task.from_round()},
                            task.round(), source.stream.epoch_size()),
           .snapshot_path = snapshot,
           .snapshot_key = absl::StrCat(session_.assignment().job_id(), "/",
                                        workload_.summary.fingerprint(), "/", task.resume_key()),
           .step = client_ == nullptr ? nullptr : client_->BeginRound()},
          ControlFor("training")));
  result.MergeFrom(round.Result());
  Bundle update;
  if (result.samples() > 0 && client_ == nullptr) {
    update = rounds_->Finish(global_);
  } else if (result.samples() > 0) {
    ASSIGN_OR_RETURN(State shared,
                     client_->FinishRound(task.round(), ControlFor("scoring"), result));
    update = BundleOf(std::move(shared));
  }
  session_.Enter("sending");
  absl::Status sent = session_.Commit(result, update.layout, SourceOf(update), ViewOf(global_));
  // After a rejection, the next try must not start from what was rejected.
  if (absl::IsInvalidArgument(sent)) Discard(snapshot);
  return sent;
}

absl::Status TaskRunner::ScoreClients() {
  session_.Enter("fetching");
  ASSIGN_OR_RETURN(const Path spool, client_->Spool());
  ASSIGN_OR_RETURN(const Bundle snapshot, FetchBundle(session_, spool));
  ASSIGN_OR_RETURN(const v1::TaskResult result,
                   client_->Score(session_.task(), snapshot, ControlFor("scoring")));
  return session_.Commit(result);
}

absl::Status TaskRunner::EvaluateRange() {
  const v1::Task::Evaluate& task = session_.task().evaluate();
  if (client_ != nullptr && task.round() > 0)
    RETURN_IF_ERROR(client_->WriteOwnModel(session_.task()));
  ASSIGN_OR_RETURN(
      const v1::TaskResult result,
      Evaluate(*learner_, {workload_.data.test, task.range()}, ControlFor("evaluating")));
  return session_.Commit(result);
}

absl::Status TaskRunner::Replicate() {
  const v1::Assignment& assignment = session_.assignment();
  RETURN_IF_ERROR(CheckShareOfSteps(session_.plan(), assignment.data(), workload_.data.train.size(),
                                    config().min_rows()));
  if (replica_ == nullptr) {
    replica_ = std::make_unique<NativeReplica>(session_.plan(), *learner_, workload_.data,
                                               config().device().uuid());
  }
  replica_->Prepare(assignment.slot(), ControlFor("joining"));
  ASSIGN_OR_RETURN(const std::unique_ptr<MeshTask> task,
                   MeshTask::Open(session_, mesh_, *replica_));
  const absl::Cleanup leave_group = [this] { replica_->UseGroup(nullptr); };
  return task->Run();
}

}  // namespace regatta
