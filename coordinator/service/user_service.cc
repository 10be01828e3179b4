#include "coordinator/service/user_service.h"

#include <sys/resource.h>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/job/job_change.h"
#include "common/job/plan.h"
#include "common/job/resolve.h"
#include "common/job/traits.h"
#include "common/results/job_upload.h"
#include "common/rpc/client.h"
#include "common/security/roles.h"
#include "common/security/tokens.h"
#include "common/tensor/splice.h"
#include "common/tensor/stream.h"
#include "coordinator/core/ledger.h"
#include "coordinator/service/job_start.h"
#include "protos/request_limits.h"

namespace regatta {
namespace {

constexpr size_t kMaxActiveJobs = 10000;
constexpr size_t kMaxRequestIdBytes = 128;
constexpr size_t kMetricsPageBytes = 4 << 20;
constexpr absl::Duration kWatchPeriod = absl::Milliseconds(500);
constexpr absl::Duration kWatchSpacing = absl::Milliseconds(20);

// Well within a client's deadline for the call.
constexpr absl::Duration kPausePatience = absl::Seconds(20);
// For the database, the listeners and a few connections.
constexpr uint64_t kOtherOpenFiles = 48;

// A merge reads every update of its round at once.
absl::Status CheckOpenFiles(const Plan& plan) {
  const uint64_t needed = plan.shards_per_round + kOtherOpenFiles;
  rlimit files{};
  if (plan.mesh || getrlimit(RLIMIT_NOFILE, &files) != 0 || needed <= files.rlim_cur)
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "workers.count: merging so many updates takes ", needed,
      " open files, and three more for each connected worker, but the coordinator may have ",
      files.rlim_cur, ". Raise its `ulimit -Hn`, or lower the count."));
}

absl::Status AddInitLayout(Layout upload, JobRecord& record) {
  std::erase_if(upload, std::bind_front(IsJobFile, std::cref(record.spec())));
  *record.mutable_init_layout() = ToProto(upload);
  // Every assignment carries this layout, so it must be small.
  if (record.init_layout().ByteSizeLong() <= kMaxJobBytes) return absl::OkStatus();
  return absl::InvalidArgumentError("model.init_from has too many tensors for a Flower app.");
}

bool IsListed(const v1::ListJobsRequest& request, const v1::JobStatus& job) {
  return (request.states().empty() || std::ranges::count(request.states(), job.state()) > 0) &&
         (request.owner().empty() || request.owner() == job.owner()) &&
         job.name().starts_with(request.name());
}

// The latest round is only given if it is what a user who asks for no round would expect.
absl::Status CheckLatest(const Plan& plan, const v1::JobStatus& status, const Progress& latest) {
  std::string problem;
  if (latest.round() == 0) {
    problem = "has only its untrained weights";
  } else if (status.state() == v1::JOB_STATE_FAILED) {
    problem = absl::StrCat("failed (", status.reason(), ")");
  } else if (status.state() == v1::JOB_STATE_SUCCEEDED && !IsFinal(plan, latest)) {
    problem = "has lost its last round";
  }
  if (problem.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("job ", status.id(), " ", problem,
                                                    ". To download what it has, ask for --round ",
                                                    latest.round(), "."));
}

// The model is worth having without its attachments, so their loss is only a warning.
absl::Status AddAttachments(const Store& store, const v1::GetJobResponse& job, Splice& tensors,
                            v1::DownloadHeader& header) {
  const v1::Model& model = job.job().model();
  if (!model.has_torchscript() && !IsFineTune(job.job())) return absl::OkStatus();
  const auto all = [](const TensorInfo&) { return true; };
  if (model.has_torchscript()) {
    ASSIGN_OR_RETURN(TensorReader module,
                     TensorReader::OpenStored(store.InitPath(job.status().id())));
    tensors.Add(std::move(module), all);
  }
  absl::StatusOr<TensorReader> files = store.OpenAttachments(job.status().id());
  if (files.ok()) {
    tensors.Add(*std::move(files), all);
    return absl::OkStatus();
  }
  if (!absl::IsDataLoss(files.status())) return files.status();
  header.add_warnings(absl::StrCat(
      "the job began under an earlier release, or its attachments are damaged. ",
      model.has_torchscript() ? "There is no module.pt: load model.pt into your own module"
                              : "Copy the tokenizer and the generation config from its base"));
  return absl::OkStatus();
}

// Sends the files that a script wrote. They have a stream of their own, so that their names and
// those of the model's tensors cannot be confused.
absl::Status SendOutputs(const Path& path, grpc::ServerWriter<v1::DownloadResponse>& writer) {
  ASSIGN_OR_RETURN(TensorReader files, TensorReader::OpenStored(path));
  v1::DownloadResponse response;
  *response.mutable_header()->mutable_layout() = ToProto(files.layout());
  writer.Write(response);
  return SendTensors(files.layout(), FileSource(files, files.layout()), *response.mutable_chunk(),
                     [&] { return writer.Write(response); });
}

template <typename Message>
grpc::Status Answer(absl::StatusOr<Message> result, Message& response) {
  if (!result.ok()) return ToGrpc(result.status());
  response = *std::move(result);
  return grpc::Status::OK;
}

}  // namespace

absl::StatusOr<Grant> UserService::Caller(const Context& context) {
  return guard_.enabled() ? guard_.Caller(context) : Grant{Role::kAdmin, sole_user_};
}

absl::StatusOr<std::string> UserService::Permit(const Context& context, std::string_view call,
                                                const std::string& job_id) {
  ASSIGN_OR_RETURN(const Grant caller, Caller(context));
  if (caller.role == Role::kAdmin) return caller.name;
  ASSIGN_OR_RETURN(const v1::GetJobResponse job, Describe(job_id));
  absl::Status allowed = CheckMayUse(caller, job_id, job.status().owner());
  if (allowed.ok()) return caller.name;
  audit_.RecordRefusal(caller.name, call, job_id, "it belongs to " + job.status().owner());
  return allowed;
}

absl::StatusOr<std::string> UserService::Create(const Context& context,
                                                grpc::ServerReader<v1::SubmitJobRequest>& reader) {
  ASSIGN_OR_RETURN(const Grant caller, Caller(context));
  v1::SubmitJobRequest request;
  if (!reader.Read(&request))
    return absl::InvalidArgumentError("the request holds no job, or one past the limit of 1 MiB.");
  JobRecord record;
  *record.mutable_spec() = request.job();
  RETURN_IF_ERROR(ResolveJob(*record.mutable_spec()));
  const Plan plan(record.spec());
  RETURN_IF_ERROR(CheckAggregator(plan));
  RETURN_IF_ERROR(CheckOpenFiles(plan));
  if (request.request_id().size() > kMaxRequestIdBytes) {
    return absl::InvalidArgumentError("request_id is longer than 128 bytes.");
  }
  Layout layout;
  if (request.has_init_layout()) {
    ASSIGN_OR_RETURN(layout, FromProto(request.init_layout()));
  }
  RETURN_IF_ERROR(CheckJobUpload(record.spec(), layout));
  if (!request.init_preprocess().empty()) {
    if (!record.spec().model().has_init_from())
      return absl::InvalidArgumentError("init_preprocess needs model.init_from.");
    RETURN_IF_ERROR(
        Prefixed("model.init_from", ParseDescription(request.init_preprocess()).status()));
    record.set_init_preprocess(request.init_preprocess());
  }
  if (runner_.Read([](const Cluster& cluster, absl::Time) { return cluster.active_jobs(); }) >=
      kMaxActiveJobs) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue has its limit of ", kMaxActiveJobs, " jobs. Submit it later."));
  }
  record.set_id(absl::StrFormat("%s-%08x", Slug(record.spec().name()), UniqueNumber() >> 32));
  record.set_request_id(request.request_id());
  record.set_owner(caller.name);
  record.set_quorum_key(NewToken());
  record.set_state(v1::JOB_STATE_QUEUED);
  *record.mutable_submit_time() = ToProto(absl::Now());

  const ScratchPath spooled(runner_.store().NewSpoolPath());
  std::optional<Path> init;
  if (!layout.empty()) {
    const auto next = [&] { return reader.Read(&request) ? &request.chunk() : nullptr; };
    RETURN_IF_ERROR(
        Prefixed("model.init_from", ReceiveFile(layout, next, spooled.path()).status()));
    init = spooled.path();
  }
  const ScratchPath copied(runner_.store().NewSpoolPath());
  if (StartsFromJob(record.spec())) {
    RETURN_IF_ERROR(
        Prefixed("model.init_from", StartFromJob(context, init, copied.path(), record)));
    ASSIGN_OR_RETURN(const TensorReader start,
                     TensorReader::OpenStored(init.emplace(copied.path())));
    layout = start.layout();
  }
  if (record.spec().model().has_flower()) RETURN_IF_ERROR(AddInitLayout(layout, record));
  ASSIGN_OR_RETURN(std::string id, runner_.store().CreateJob(record, init));
  if (id == record.id()) {
    audit_.Record(
        caller.name, "submitted", id,
        absl::StrCat(KindOf(record.spec().model()), " under ", KindOf(record.spec().strategy())));
    runner_.Update([&](Cluster& cluster, absl::Time) {
      cluster.AddJob(record, std::nullopt);
      (*cluster.FindJob(id))->NoteSubmission();
    });
  }
  return id;
}

absl::Status UserService::StartFromJob(const Context& context, const std::optional<Path>& files,
                                       const Path& out, JobRecord& record) {
  ASSIGN_OR_RETURN(JobReference reference, JobReference::Parse(record.spec().model().init_from()));
  ASSIGN_OR_RETURN(const v1::GetJobResponse source, Find(reference.job));
  RETURN_IF_ERROR(CheckNamesWhole(reference.job, source.status()));
  reference.job = source.status().id();
  ASSIGN_OR_RETURN(const std::string actor, Permit(context, "SubmitJob", reference.job));
  v1::DownloadRequest request;
  request.set_job_id(reference.job);
  if (reference.best) request.set_best(true);
  ASSIGN_OR_RETURN(Store::OpenRound round, runner_.store().OpenForDownload(request));
  if (!reference.best)
    RETURN_IF_ERROR(CheckLatest(Plan(source.job()), source.status(), round.progress));
  audit_.Record(actor, "downloaded", reference.job,
                absl::StrCat("round ", round.progress.round(), ", as the start of ", record.id()));
  record.mutable_spec()->mutable_model()->set_init_from(reference.ToString());
  if (!IsScript(record.spec()))
    record.set_init_preprocess(PrintDescription(source.job(), round.progress.data()));
  return WriteStart(reference, source.job(), std::move(round), record.spec(), files, out);
}

grpc::Status UserService::SubmitJob(Context* context,
                                    grpc::ServerReader<v1::SubmitJobRequest>* reader,
                                    v1::SubmitJobResponse* response) {
  return Answer(Create(*context, *reader), *response->mutable_job_id());
}

absl::StatusOr<v1::GetJobResponse> UserService::Describe(const std::string& job_id) {
  return runner_.Read(
      [&](const Cluster& cluster, absl::Time now) { return cluster.GetJob(job_id, now); });
}

absl::StatusOr<v1::GetJobResponse> UserService::Find(const std::string& text) {
  ASSIGN_OR_RETURN(const std::string id, runner_.Read([&](const Cluster& cluster, absl::Time) {
    return cluster.Identify(text);
  }));
  return Describe(id);
}

grpc::Status UserService::GetJob(Context* /*context*/, const v1::GetJobRequest* request,
                                 v1::GetJobResponse* response) {
  return Answer(Find(request->job_id()), *response);
}

grpc::Status UserService::WatchJob(Context* context, const v1::WatchJobRequest* request,
                                   grpc::ServerWriter<v1::WatchJobResponse>* writer) {
  while (!runner_.interrupted()) {
    if (const absl::Status valid = guard_.Caller(*context).status(); !valid.ok())
      return ToGrpc(valid);
    const absl::StatusOr<v1::GetJobResponse> job = Describe(request->job_id());
    if (!job.ok()) return ToGrpc(job.status());
    v1::WatchJobResponse response;
    *response.mutable_status() = job->status();
    const bool ended = HasEnded(job->status().state());
    // Flush first, so that a caller who sees the job's end finds it in the log too.
    if (ended) runner_.Flush(request->job_id());
    if (!writer->Write(response) || ended) return grpc::Status::OK;
    absl::SleepFor(kWatchSpacing);
    const absl::StatusOr<v1::GetJobResponse> again = Describe(request->job_id());
    if (again.ok() && again->status().state() == job->status().state()) {
      runner_.AwaitStorage(kWatchPeriod);
    }
  }
  return {grpc::StatusCode::UNAVAILABLE, "the coordinator is stopping."};
}

grpc::Status UserService::ListJobs(Context* /*context*/, const v1::ListJobsRequest* request,
                                   v1::ListJobsResponse* response) {
  std::vector<std::shared_ptr<const v1::JobSpec>> specs;
  runner_.Read([&](const Cluster& cluster, absl::Time now) {
    for (v1::JobStatus& job : cluster.ListJobs(/*active_only=*/false, now)) {
      if (!IsListed(*request, job)) continue;
      specs.push_back(cluster.SpecOf(job.id()));
      job.clear_workers();
      job.clear_quorum();
      job.clear_trust();
      *response->add_jobs() = std::move(job);
    }
  });
  for (int i = 0; const auto& settings : DifferingSettings(specs))
    response->mutable_jobs(i++)->mutable_differing_settings()->insert(settings.begin(),
                                                                      settings.end());
  return grpc::Status::OK;
}

absl::Status UserService::Control(const Context& context, std::string_view call,
                                  std::string_view done, const std::string& job_id,
                                  absl::Status (Job::*action)(const std::string& actor)) {
  ASSIGN_OR_RETURN(const std::string actor, Permit(context, call, job_id));
  bool taken = false;
  absl::Status stored = runner_.UpdateDurably(job_id, [&](Cluster& cluster) -> absl::Status {
    ASSIGN_OR_RETURN(Job * job, cluster.FindJob(job_id));
    RETURN_IF_ERROR((job->*action)(actor));
    taken = true;
    return absl::OkStatus();
  });
  if (taken) audit_.Record(actor, done, job_id);
  return stored;
}

grpc::Status UserService::PauseJob(Context* context, const v1::PauseJobRequest* request,
                                   v1::PauseJobResponse* /*response*/) {
  const std::string& id = request->job_id();
  if (const absl::Status asked = Control(*context, "PauseJob", "paused", id, &Job::Pause);
      !asked.ok())
    return ToGrpc(asked);
  const auto stopping = [&](const Cluster& cluster, absl::Time) { return cluster.IsStopping(id); };
  const absl::Time give_up = MonotonicNow() + kPausePatience;
  while (runner_.Read(stopping) && MonotonicNow() < give_up && !runner_.interrupted())
    runner_.AwaitStorage(kWatchPeriod);
  runner_.Flush(id);
  return grpc::Status::OK;
}

grpc::Status UserService::ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                                    v1::ResumeJobResponse* /*response*/) {
  return ToGrpc(Control(*context, "ResumeJob", "resumed", request->job_id(), &Job::Resume));
}

grpc::Status UserService::CancelJob(Context* context, const v1::CancelJobRequest* request,
                                    v1::CancelJobResponse* /*response*/) {
  return ToGrpc(Control(*context, "CancelJob", "cancelled", request->job_id(), &Job::Cancel));
}

absl::StatusOr<v1::ChangeJobResponse> UserService::Change(const Context& context,
                                                          const v1::ChangeJobRequest& request) {
  const std::string& id = request.job_id();
  ASSIGN_OR_RETURN(const std::string actor, Permit(context, "ChangeJob", id));
  const Lock lock(changing_);
  // A round that was being stored as the job stopped counts too.
  runner_.Flush(id);
  ASSIGN_OR_RETURN(const v1::GetJobResponse job, Describe(id));
  ASSIGN_OR_RETURN(const v1::JobSpec changed, ApplySettings(job.job(), {request.settings().begin(),
                                                                        request.settings().end()}));
  RETURN_IF_ERROR(CheckAggregator(Plan(changed)));
  RETURN_IF_ERROR(CheckOpenFiles(Plan(changed)));
  v1::ChangeJobResponse response;
  bool taken = false;
  const absl::Status stored = runner_.UpdateDurably(id, [&](Cluster& cluster) -> absl::Status {
    ASSIGN_OR_RETURN(const std::vector<std::string> changes,
                     cluster.Change(id, changed, request.resume(), actor));
    response.mutable_changes()->Assign(changes.begin(), changes.end());
    taken = true;
    return absl::OkStatus();
  });
  if (!response.changes().empty()) {
    audit_.Record(actor, "changed", id, absl::StrJoin(response.changes(), ", "));
  } else if (taken && request.resume()) {
    audit_.Record(actor, "resumed", id);
  }
  RETURN_IF_ERROR(stored);
  return response;
}

grpc::Status UserService::ChangeJob(Context* context, const v1::ChangeJobRequest* request,
                                    v1::ChangeJobResponse* response) {
  return Answer(Change(*context, *request), *response);
}

grpc::Status UserService::DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                                    v1::DeleteJobResponse* /*response*/) {
  const std::string& id = request->job_id();
  const absl::StatusOr<std::string> actor = Permit(*context, "DeleteJob", id);
  if (!actor.ok()) return ToGrpc(actor.status());
  bool taken = false;
  const absl::Status deleted = runner_.UpdateDurably(id, [&](Cluster& cluster) -> absl::Status {
    RETURN_IF_ERROR(cluster.Delete(id));
    taken = true;
    return absl::OkStatus();
  });
  // The job's own log has gone with it.
  if (taken) {
    WriteLog(Severity::kInfo, actor->empty() ? "deleted" : "deleted (by " + *actor + ")", {id});
    audit_.Record(*actor, "deleted", id);
  }
  return ToGrpc(deleted);
}

grpc::Status UserService::ReadLog(Context* /*context*/, const v1::ReadLogRequest* request,
                                  v1::ReadLogResponse* response) {
  if (const absl::Status known = Describe(request->job_id()).status(); !known.ok()) {
    return ToGrpc(known);
  }
  return Answer(runner_.store().catalog().ReadLog(*request), *response);
}

absl::StatusOr<v1::ReadMetricsResponse> UserService::MetricsOf(
    const v1::ReadMetricsRequest& request) {
  RETURN_IF_ERROR(Describe(request.job_id()).status());
  Catalog& catalog = runner_.store().catalog();
  ASSIGN_OR_RETURN(const std::vector<Progress> kept, catalog.KeptRounds(request.job_id()));
  v1::ReadMetricsResponse response;
  if (kept.empty() || kept[0].round() == 0) return response;
  const uint64_t settled = kept[0].round() - (kept[0].evaluation_due() ? 1 : 0);
  ASSIGN_OR_RETURN(std::vector<v1::RoundMetrics> lines,
                   catalog.ReadMetrics(request.job_id(), request.after_round(), settled));
  // A page has at least two lines if there are two, so that a caller who asks for its last line
  // again still gets further.
  for (size_t i = 0, bytes = 0; i < lines.size() && (i < 2 || bytes < kMetricsPageBytes); ++i) {
    bytes += lines[i].ByteSizeLong();
    *response.add_rounds() = std::move(lines[i]);
  }
  return response;
}

grpc::Status UserService::ReadMetrics(Context* /*context*/, const v1::ReadMetricsRequest* request,
                                      v1::ReadMetricsResponse* response) {
  return Answer(MetricsOf(*request), *response);
}

absl::Status UserService::Send(const std::string& actor, const v1::DownloadRequest& request,
                               grpc::ServerWriter<v1::DownloadResponse>& writer) {
  ASSIGN_OR_RETURN(const v1::GetJobResponse job, Describe(request.job_id()));
  ASSIGN_OR_RETURN(Store::OpenRound round, runner_.store().OpenForDownload(request));
  const Plan plan(job.job());
  const bool latest = !request.has_round() && !request.best();
  if (latest) RETURN_IF_ERROR(CheckLatest(plan, job.status(), round.progress));
  audit_.Record(actor, "downloaded", request.job_id(),
                absl::StrCat(request.outputs() ? "the script's files of " : "", "round ",
                             round.progress.round()));
  const Path outputs = runner_.store().OutputsPath(request.job_id());
  const bool has_outputs = IsFinal(plan, round.progress) && Exists(outputs);
  if (request.outputs()) {
    return has_outputs ? SendOutputs(outputs, writer)
                       : absl::NotFoundError("no script wrote files for that round's results.");
  }
  Splice tensors;
  tensors.Add(std::move(round.reader),
              [](const TensorInfo& tensor) { return !Exported({tensor}).empty(); });
  v1::DownloadResponse response;
  v1::DownloadHeader& header = *response.mutable_header();
  RETURN_IF_ERROR(AddAttachments(runner_.store(), job, tensors, header));
  const Layout& layout = tensors.layout();
  *header.mutable_status() = job.status();
  if (round.progress.round() != job.status().round()) {
    DescribeProgress(plan, round.progress, *header.mutable_status());
  }
  *header.mutable_job() = job.job();
  *header.mutable_layout() = ToProto(layout);
  *header.mutable_input_shape() = round.progress.data().shape();
  header.set_classes(round.progress.data().classes());
  *header.mutable_data() = round.progress.data();
  header.set_preprocess(PrintDescription(job.job(), header.data()));
  header.set_outputs(has_outputs);
  header.set_best_round(round.best_round);
  if (latest && job.status().state() != v1::JOB_STATE_SUCCEEDED)
    header.add_warnings("the job is " + StateName(job.status().state()) + ", and not finished");
  writer.Write(response);

  for (uint64_t after = 0; after < round.progress.round();) {
    ASSIGN_OR_RETURN(
        const std::vector<v1::RoundMetrics> page,
        runner_.store().catalog().ReadMetrics(request.job_id(), after, round.progress.round()));
    if (page.empty())
      return absl::UnavailableError("the job was rolled back or deleted meanwhile.");
    for (const v1::RoundMetrics& metrics : page) {
      *response.mutable_metrics() = metrics;
      writer.Write(response);
    }
    after = page.back().round();
  }
  return SendTensors(layout, tensors.Source(), *response.mutable_chunk(),
                     [&] { return writer.Write(response); });
}

grpc::Status UserService::Download(Context* context, const v1::DownloadRequest* request,
                                   grpc::ServerWriter<v1::DownloadResponse>* writer) {
  const absl::StatusOr<std::string> actor = Permit(*context, "Download", request->job_id());
  return ToGrpc(actor.ok() ? Send(*actor, *request, *writer) : actor.status());
}

grpc::Status UserService::ListWorkers(Context* /*context*/,
                                      const v1::ListWorkersRequest* /*request*/,
                                      v1::ListWorkersResponse* response) {
  const std::vector<v1::WorkerStatus> workers =
      runner_.Read([](const Cluster& cluster, absl::Time) { return cluster.ListWorkers(); });
  response->mutable_workers()->Assign(workers.begin(), workers.end());
  return grpc::Status::OK;
}

absl::Status UserService::Dismiss(const Context& context, const std::string& worker_id,
                                  bool at_once) {
  ASSIGN_OR_RETURN(const Grant caller, Caller(context));
  RETURN_IF_ERROR(runner_.Update([&](Cluster& cluster, absl::Time) {
    return cluster.Dismiss(worker_id, at_once, caller.name);
  }));
  audit_.Record(caller.name, at_once ? "evicted" : "drained", worker_id);
  return absl::OkStatus();
}

grpc::Status UserService::DrainWorker(Context* context, const v1::DrainWorkerRequest* request,
                                      v1::DrainWorkerResponse* /*response*/) {
  return ToGrpc(Dismiss(*context, request->worker_id(), /*at_once=*/false));
}

grpc::Status UserService::EvictWorker(Context* context, const v1::EvictWorkerRequest* request,
                                      v1::EvictWorkerResponse* /*response*/) {
  return ToGrpc(Dismiss(*context, request->worker_id(), /*at_once=*/true));
}

grpc::Status UserService::ReadAudit(Context* /*context*/, const v1::ReadAuditRequest* request,
                                    v1::ReadAuditResponse* response) {
  return Answer(runner_.store().catalog().ReadAudit(request->after_sequence()), *response);
}

}  // namespace regatta
