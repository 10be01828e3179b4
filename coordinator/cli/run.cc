#include "coordinator/cli/run.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <future>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/command_line.h"
#include "common/base/detached_stderr.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/adapters.h"
#include "common/job/evaluation.h"
#include "common/job/plan.h"
#include "common/json/print_message.h"
#include "common/results/private_files.h"
#include "common/results/results.h"
#include "common/results/results_folder.h"
#include "coordinator/cli/download.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/local_workers.h"
#include "coordinator/cli/reports.h"
#include "coordinator/cli/run_job.h"
#include "coordinator/cli/script_outputs.h"
#include "coordinator/core/job.h"
#include "coordinator/core/placement.h"
#include "coordinator/service/server.h"
#include "lighthouse/membership.h"

namespace regatta {
namespace {

using Stub = CoordinatorClient::Stub;

constexpr absl::Duration kPoll = absl::Milliseconds(10);
constexpr absl::Duration kStartPatience = absl::Minutes(10);
constexpr absl::Duration kQuietStart = absl::Seconds(5);
constexpr absl::Duration kStorePatience = absl::Minutes(10);
constexpr uint32_t kMaxLocalWorkers = 256;

// A digest that names the run's state folder. Two runs have the same digest exactly when the second
// may go on from the first, wherever their files are. State format 1 also had `data_dir` in the
// digest.
absl::StatusOr<std::string> Fingerprint(LocalJob& job, const Path& data_dir = {}) {
  Submission& submission = job.submission;
  uint32_t crc = Crc32(PrintMessage(job.identity, JsonStyle::kSettings) + data_dir.string());
  for (const std::string& file : submission.files.contents) crc = Crc32(file, crc);
  if (IsScript(job.identity))
    crc = Crc32(ToProto(submission.files.layout).SerializeAsString(), crc);
  if (submission.init) {
    ASSIGN_OR_RETURN(const uint32_t weights, submission.init->Verify());
    crc = JoinCrc32(crc, weights, 1);
  }
  return absl::StrFormat("%08x", crc);
}

// Renames the job's state folder if it has a name of format 1, and mentions the state folders that
// other jobs have left.
absl::Status AdoptEarlierState(LocalJob& job, const Path& data_dir, const Path& state) {
  for (const Path& other : EntriesOf(state.parent_path())) {
    if (other == state || !other.filename().string().starts_with(kRunStatePrefix)) continue;
    ASSIGN_OR_RETURN(const std::string earlier, Fingerprint(job, data_dir));
    if (!Exists(state) && other.filename() == absl::StrCat(kRunStatePrefix, earlier)) {
      RETURN_IF_ERROR(Rename(other, state));
    } else {
      std::cerr << "An unfinished run with other settings is in " << other.string() << ".\n";
    }
  }
  return absl::OkStatus();
}

void WarnUnlessDevicesFit(v1::JobSpec& spec, const v1::ListWorkersResponse& started) {
  const Plan plan(spec);
  std::vector<v1::WorkerInfo> infos(started.workers_size());
  Workers workers;
  for (const v1::WorkerStatus& worker : started.workers()) {
    v1::WorkerInfo& info = infos[workers.size()];
    info.set_id(worker.id());
    *info.mutable_device() = worker.device();
    if (worker.has_script_device()) *info.mutable_script_device() = worker.script_device();
    *info.mutable_labels() = worker.labels();
    for (const std::string& capability : RequiredCapabilities(plan))
      info.add_capabilities(capability);
    workers.push_back(&info);
  }
  const std::vector<std::string> owners(spec.workers().ids().begin(), spec.workers().ids().end());
  if (MostSeated({plan, owners, {}}, workers) == SeatsOf(spec)) return;
  std::cerr << "warning: this machine cannot meet workers.devices. Going on with "
            << Printable(DeviceFor(spec, infos[0]).name()) << ".\n";
  spec.mutable_workers()->clear_devices();
}

void MentionPlainPath(const v1::JobSpec& spec, v1::ListWorkersResponse started) {
  for (v1::WorkerStatus& worker : *started.mutable_workers()) {
    if (std::ranges::count(worker.device().tuned_models(), KindOf(spec.model())) > 0)
      worker.mutable_device()->clear_plain_reason();
  }
  std::cerr << FormatPlainReasons(started);
}

absl::Status CheckBuiltinModels(const v1::ListWorkersResponse& started) {
  for (const v1::WorkerStatus& worker : started.workers()) {
    if (!worker.builtin_refusal().empty())
      return absl::InvalidArgumentError(Printable(worker.builtin_refusal()));
  }
  return absl::OkStatus();
}

// Submits the job to the local coordinator, and keeps the workers running until the job ends.
class LocalRun {
 public:
  LocalRun(StopSignals& signals, Server& server, LocalWorkers& workers,
           const ResultsFolder& results)
      : signals_(signals),
        server_(server),
        client_(server.address()),
        workers_(workers),
        results_(results) {}

  // Returns the job's last status, or Cancelled if a signal arrived.
  absl::StatusOr<v1::JobStatus> Train(Submission& submission, bool for_caller) {
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse started, AwaitWorkers(submission.spec));
    if (!IsScript(submission.spec)) {
      RETURN_IF_ERROR(CheckBuiltinModels(started));
      MentionPlainPath(submission.spec, started);
    }
    WarnUnlessDevicesFit(submission.spec, started);
    ASSIGN_OR_RETURN(const std::string id, SubmitOrResume(submission));
    Canceller canceller;
    auto last = std::async(std::launch::async,
                           [&] { return FollowJob(client_, id, canceller, for_caller); });
    absl::Status status;
    // A caller's worker is never started again, so there is little to look after beside its script.
    const std::chrono::milliseconds rest(for_caller ? 200 : 0);
    while (status.ok() && last.wait_for(rest) != std::future_status::ready) {
      status = Step(/*starting=*/false);
      status.Update(CheckDataOnce(id));
    }
    // Only a mesh needs a checkpoint now. The hub has stored every round, and its workers have
    // snapshots of the next.
    if (absl::IsCancelled(status) && Plan(submission.spec).mesh) {
      std::cerr << "Storing a checkpoint. Ctrl-C again stops without one.\n";
      Pause(id);
    }
    canceller.Cancel();
    last.wait();
    RETURN_IF_ERROR(status);
    RETURN_IF_ERROR(CheckDataOnce(id));
    return last.get();
  }

  int signal() const { return signal_; }

 private:
  // As soon as the job's data is known, fails if the results folder holds results that were trained
  // on other data.
  absl::Status CheckDataOnce(const std::string& id) {
    if (!data_.empty()) return absl::OkStatus();
    data_ = server_.DataDigest(id);
    return data_.empty() ? absl::OkStatus() : results_.CheckData(data_);
  }

  // The state folder holds this one job, if it holds any.
  absl::StatusOr<std::string> SubmitOrResume(Submission& submission) {
    ASSIGN_OR_RETURN(const v1::ListJobsResponse stored,
                     client_.Call(&Stub::ListJobs, v1::ListJobsRequest()));
    if (stored.jobs().empty()) return client_.Submit(submission, "run");
    const v1::JobStatus& job = stored.jobs(0);
    if (job.round() > 0) std::cerr << "Going on from round " << job.round() << ".\n";
    if (job.state() == v1::JOB_STATE_SUCCEEDED) return job.id();
    // Resuming is refused only if the last run ended while the job was pausing.
    if (client_.CallForJob(&Stub::ResumeJob, job.id()).ok()) return job.id();
    Pause(job.id());
    RETURN_IF_ERROR(client_.CallForJob(&Stub::ResumeJob, job.id()).status());
    return job.id();
  }

  // Pauses the job, and waits until the mesh has stored what it has trained, or a second signal
  // comes.
  void Pause(const std::string& id) {
    Canceller canceller;
    auto paused = std::async(std::launch::async, [&] {
      v1::PauseJobRequest request;
      request.set_job_id(id);
      v1::PauseJobResponse response;
      while (
          client_.stub().PauseJob(Canceller::Call(canceller).context(), request, &response).ok()) {
        const absl::StatusOr<v1::GetJobResponse> job = client_.CallForJob(&Stub::GetJob, id);
        if (!job.ok() || job->status().state() != v1::JOB_STATE_RUNNING) return;
      }
    });
    while (paused.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      if (signals_.Await(kPoll) != 0) canceller.Cancel();
    }
  }

  absl::Status Step(bool starting) {
    RETURN_IF_ERROR(workers_.Tend(starting));
    signal_ = signals_.Await(kPoll);
    return signal_ == 0 ? absl::OkStatus()
                        : absl::CancelledError("interrupted. The same command goes on from here.");
  }

  absl::StatusOr<v1::ListWorkersResponse> AwaitWorkers(const v1::JobSpec& spec) {
    const absl::Time start = MonotonicNow();
    for (bool explained = false; MonotonicNow() < start + kStartPatience;) {
      RETURN_IF_ERROR(Step(/*starting=*/true));
      ASSIGN_OR_RETURN(v1::ListWorkersResponse started,
                       client_.Call(&Stub::ListWorkers, v1::ListWorkersRequest()));
      if (std::cmp_equal(started.workers_size(), SeatsOf(spec))) return started;
      if (explained || MonotonicNow() < start + kQuietStart) continue;
      std::cerr << "Waiting for the workers. A GPU is checked before its first job.\n";
      explained = true;
    }
    return absl::DeadlineExceededError("the workers did not start within ten minutes.");
  }

  StopSignals& signals_;
  Server& server_;
  const CoordinatorClient client_;
  LocalWorkers& workers_;
  const ResultsFolder& results_;
  std::string data_;
  int signal_ = 0;
};

// Copies the clients' private tensors to `staging`, as the workers' folders hold the only copy.
// Returns the text to print about them.
absl::StatusOr<std::string> StagePrivateTensors(Server& server, const std::string& id,
                                                const Path& state, const Path& staging,
                                                const Path& out) {
  std::string text;
  for (const Path& worker : EntriesOf(state / "workers")) {
    const std::string name = worker.filename();
    const Path own = worker / (name + ".private") / id;
    for (v1::JobRelease& release : server.Releases(name, id)) {
      // This coordinator goes with the run, so the job is never extended.
      release.clear_kept_states();
      ApplyRelease(own, release);
    }
    if (EntriesOf(own).empty()) continue;
    RETURN_IF_ERROR(CopyOwnModels(own, staging / kPrivateFolder / name));
    if (text.empty()) {
      text = absl::StrCat("Those lack the private tensors. Each worker's whole model is in ",
                          (out / kPrivateFolder).string(), "\n");
    }
    if (Exists(own / kModelFile)) continue;
    absl::StrAppend(&text, name,
                    " missed the last evaluation, so it has only its private tensors, in ",
                    (out / kPrivateFolder / name).string(), "\n");
  }
  return text;
}

// Writes the results of the job's latest round, and gives the last lines to print.
absl::StatusOr<std::string> WriteLatest(Server& server, const LocalJob& job,
                                        const v1::JobStatus& status, const Path& state,
                                        ResultsFolder& results) {
  v1::DownloadRequest request;
  request.set_job_id(status.id());
  if (status.state() != v1::JOB_STATE_SUCCEEDED) request.set_round(status.round());
  ASSIGN_OR_RETURN(const Path staging, results.Stage());
  ASSIGN_OR_RETURN(const v1::DownloadHeader header,
                   StageResults(CoordinatorClient(server.address()), request, staging));
  for (const Path& file : {staging / kJobFile, staging / kBestFolder / kJobFile}) {
    if (job.as_given && Exists(file))
      RETURN_IF_ERROR(WriteWholeFile(file, PrintMessage(*job.as_given, JsonStyle::kSettings)));
  }
  ASSIGN_OR_RETURN(const std::string of_private,
                   IsScript(header.job())
                       ? StageOutputs(state, staging, results.path())
                       : StagePrivateTensors(server, status.id(), state, staging, results.path()));
  RETURN_IF_ERROR(results.PublishStaged(server.DataDigest(status.id())));
  FlushStderr();
  return DescribeResults(header.job(), status, results.path()) + of_private + FormatFaults(status) +
         FormatLeftOut(status);
}

// The advice to download the model is of no use once this coordinator has gone.
absl::Status LocalOutcomeOf(v1::JobStatus status) {
  status.set_reason(status.reason().substr(0, status.reason().rfind(kModelIsStored)));
  return OutcomeOf(status);
}

// Writes the results of a job that has ended, or only its summary. Returns whether the model was
// written, as it is even for a script that fails after its last round.
absl::StatusOr<bool> Conclude(Server& server, const LocalJob& job, const v1::JobStatus& status,
                              const Path& state, ResultsFolder& results) {
  const bool trained = IsScript(job.identity) && status.round() > 0 &&
                       status.round() == status.total_rounds() && WhyUnsound(status.eval()).empty();
  if (status.state() != v1::JOB_STATE_SUCCEEDED && !trained) {
    RETURN_IF_ERROR(results.WriteSummaryAlone(status));
    return false;
  }
  ASSIGN_OR_RETURN(const std::string text, WriteLatest(server, job, status, state, results));
  std::cout << text << std::flush;
  return true;
}

// The job's status once it has stored all that the caller sent, and has ended. Empty if it was
// never submitted.
absl::StatusOr<v1::JobStatus> EndCallersJob(Server& server) {
  server.BeginShutdown();
  const absl::Time give_up = MonotonicNow() + kStorePatience;
  while (!server.Quiet() && MonotonicNow() < give_up) absl::SleepFor(kPoll);
  const CoordinatorClient client(server.address());
  ASSIGN_OR_RETURN(const v1::ListJobsResponse stored,
                   client.Call(&Stub::ListJobs, v1::ListJobsRequest()));
  if (stored.jobs().empty()) return v1::JobStatus();
  const std::string& id = stored.jobs(0).id();
  if (!HasEnded(stored.jobs(0).state()))
    RETURN_IF_ERROR(client.CallForJob(&Stub::CancelJob, id).status());
  ASSIGN_OR_RETURN(const v1::GetJobResponse job, client.CallForJob(&Stub::GetJob, id));
  return job.status();
}

// Gives whether the job succeeded. `trouble` is the error that ended the wait for the job, if the
// job had not ended.
absl::StatusOr<bool> ConcludeForCaller(Server& server, const LocalJob& job,
                                       const absl::Status& trouble, const Path& state,
                                       ResultsFolder& results) {
  if (!trouble.ok() && !absl::IsAborted(trouble) && !absl::IsCancelled(trouble)) return trouble;
  ASSIGN_OR_RETURN(const v1::JobStatus status, EndCallersJob(server));
  if (status.state() == v1::JOB_STATE_SUCCEEDED)
    return Conclude(server, job, status, state, results);
  // Python prints what the script raises, which never reaches the job. Any other fault is told
  // here.
  if (status.state() == v1::JOB_STATE_FAILED) {
    std::cerr << "error: " << Printable(LocalOutcomeOf(status).message()) << '\n';
  } else if (!status.workers().empty() && !status.workers(0).last_error().empty()) {
    std::cerr << "error: " << Printable(status.workers(0).last_error()) << '\n';
  }
  if (status.round() == 0) {
    std::cerr << "The script did not finish a round, so there are no results.\n";
    return false;
  }
  RETURN_IF_ERROR(WriteLatest(server, job, status, state, results).status());
  std::cerr << "The script did not finish. The results of round " << status.round() << " of "
            << status.total_rounds() << " are in " << results.path().string() << ".\n";
  return false;
}

// Gives the job's last status.
absl::StatusOr<v1::JobStatus> TrainLocally(Server& server, Submission& submission,
                                           const LocalWorkers::Options& options,
                                           const ResultsFolder& results, StopSignals& signals,
                                           int& signal) {
  LocalWorkers workers(submission.spec, options);
  if (IsScript(submission.spec) && !IsLocal(submission.spec)) {
    for (const std::string& id : workers.ids())
      RETURN_IF_ERROR(ShareOutputs(options.state_dir.parent_path(), id));
  }
  LocalRun run(signals, server, workers, results);
  absl::StatusOr<v1::JobStatus> last = run.Train(submission, options.caller.has_value());
  signal = run.signal();
  return last;
}

// The round that the state folder's job has stored. The folder is removed in the end, so this is
// FailedPrecondition if it has files of which the coordinator knows nothing.
absl::StatusOr<uint64_t> StoredRound(const Server& server, const Path& state) {
  ASSIGN_OR_RETURN(
      const v1::ListJobsResponse stored,
      CoordinatorClient(server.address()).Call(&Stub::ListJobs, v1::ListJobsRequest()));
  for (const Path& folder : EntriesOf(state / "jobs")) {
    if (EntriesOf(folder).empty() ||
        std::ranges::count(stored.jobs(), folder.filename().string(), &v1::JobStatus::id) > 0)
      continue;
    return absl::FailedPreconditionError(
        absl::StrCat("the record of the checkpoints in ", folder.string(),
                     " is damaged or gone. They are left alone. To start afresh, move ",
                     state.string(), " away."));
  }
  return stored.jobs().empty() ? 0 : stored.jobs(0).round();
}

absl::StatusOr<Path> DataFolderOf(const RunOptions& options) {
  Path folder = options.data_dir.empty() ? std::filesystem::absolute(options.job_file).parent_path()
                                         : std::filesystem::absolute(options.data_dir);
  if (std::error_code missing; std::filesystem::is_directory(folder, missing)) return folder;
  return absl::InvalidArgumentError("--data-dir: there is no folder " + folder.string() + ".");
}

// A job keeps the processes that it began with.
absl::Status KeepStoredWorkers(const Server& server, v1::JobSpec& spec) {
  const CoordinatorClient client(server.address());
  ASSIGN_OR_RETURN(const v1::ListJobsResponse stored,
                   client.Call(&Stub::ListJobs, v1::ListJobsRequest()));
  if (stored.jobs().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::GetJobResponse job,
                   client.CallForJob(&Stub::GetJob, stored.jobs(0).id()));
  if (SeatsOf(job.job()) == SeatsOf(spec)) return absl::OkStatus();
  std::cerr << "The job keeps the workers.processes of " << SeatsOf(job.job())
            << " that it began with.\n";
  *spec.mutable_workers() = job.job().workers();
  return absl::OkStatus();
}

// Checks --caller, and marks its socket close-on-exec, so that no child but the one worker gets it.
absl::Status CheckCaller(const RunOptions& options) {
  if (!options.caller) return absl::OkStatus();
  const auto socket = static_cast<int>(*options.caller);
  if (struct stat file{}; fstat(socket, &file) != 0 || !S_ISSOCK(file.st_mode) ||
                          fcntl(socket, F_SETFD, FD_CLOEXEC) != 0)
    return absl::InvalidArgumentError(
        "--caller: that is no open socket. The flag is for regatta.init.");
  if (options.processes)
    return absl::InvalidArgumentError("--caller and --processes exclude each other.");
  return absl::OkStatus();
}

LocalWorkers::Options WorkerOptions(const RunOptions& options, const v1::JobSpec& spec,
                                    const Server& server, const Path& data_dir, const Path& state) {
  // The number of threads may change how sums round, so it follows from the number of shards and
  // not of processes.
  return {
      .coordinator = server.address(),
      .threads = options.threads.value_or(std::max(1U, UsableCores() / spec.workers().count())),
      .device = options.device,
      .plain = options.plain,
      .data_dir = data_dir.lexically_normal(),
      .state_dir = state / "workers",
      .script_dir = std::filesystem::absolute(options.job_file).parent_path(),
      .python = options.python,
      .caller = options.caller ? std::optional(static_cast<int>(*options.caller)) : std::nullopt};
}

// Removes the state, unless it has a round to go on from that is not in the results.
void CleanUp(std::unique_ptr<Server> server, const Path& state, bool wrote_model, bool may_go_on,
             ResultsFolder& results) {
  // If the stored round cannot be read, assume that there is one.
  const uint64_t round = wrote_model || !may_go_on ? 0 : StoredRound(*server, state).value_or(1);
  server.reset();
  if (round > 0) {
    std::cerr << "Round " << round << " is kept in " << state.string()
              << ". The same command goes on from there; remove that folder to start afresh.\n";
    return;
  }
  if (wrote_model || RescueOutputs(state, results.path())) Discard(state);
  if (!wrote_model) results.Abandon();
}

// Says so if this run starts afresh beside an unfinished one. Editing a script makes a different
// job, which its user may not expect.
void NoteUnfinished(const std::string& name, const Path& own) {
  const Path first = own.parent_path() / name;
  if (first == own || std::ranges::none_of(EntriesOf(first), [](const Path& entry) {
        return entry.filename().string().starts_with(kRunStatePrefix);
      }))
    return;
  std::cerr << first.string()
            << " is unfinished, but had other settings or files. So this starts afresh, in "
            << own.string() << ".\n";
}

// Gives the exit code, unless there is an error to print.
absl::StatusOr<int> Run(const RunOptions& options, StopSignals& signals, int& signal) {
  RETURN_IF_ERROR(CheckCaller(options));
  ASSIGN_OR_RETURN(LocalJob job, LoadLocalJob(options, UsableCores()));
  v1::JobSpec& spec = job.submission.spec;
  if (SeatsOf(spec) > kMaxLocalWorkers || options.threads == 0U) {
    return absl::InvalidArgumentError(absl::StrCat("run starts at most ", kMaxLocalWorkers,
                                                   " workers, each with at least 1 thread."));
  }
  ASSIGN_OR_RETURN(const Path data_dir, DataFolderOf(options));
  // A caller's files are not known, so no two of its runs are taken for the same.
  ASSIGN_OR_RETURN(const std::string fingerprint,
                   options.caller ? absl::StrCat(absl::Hex(UniqueNumber())) : Fingerprint(job));
  const Claimant claimant{"run:" + fingerprint, spec, InputsOf(spec, options.job_file, data_dir),
                          options.overwrite};
  ASSIGN_OR_RETURN(const std::unique_ptr<ResultsFolder> results,
                   ResultsFolder::Open(options.out.empty()
                                           ? ResultsFolder::Default(claimant, /*unfinished=*/true)
                                           : Path(options.out),
                                       claimant));
  const Path state =
      std::filesystem::absolute(results->path() / absl::StrCat(kRunStatePrefix, fingerprint));
  RETURN_IF_ERROR(AdoptEarlierState(job, data_dir, state));
  RETURN_IF_ERROR(MakePrivateFolders(state));
  MakePrivate(state);
  ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                   Server::Start({.ports = {},
                                  .state_dir = state,
                                  .lighthouse = "",
                                  .heartbeat_timeout = kDefaultHeartbeatTimeout}));
  ASSIGN_OR_RETURN(const uint64_t began_at, StoredRound(*server, state));
  if (IsScript(spec)) RETURN_IF_ERROR(KeepStoredWorkers(*server, spec));
  RETURN_IF_ERROR(results->Claim());
  if (IsScript(spec) && began_at == 0 && options.out.empty() && !options.caller)
    NoteUnfinished(spec.name(), results->path());
  const absl::StatusOr<v1::JobStatus> last =
      TrainLocally(*server, job.submission, WorkerOptions(options, spec, *server, data_dir, state),
                   *results, signals, signal);
  if (options.caller) {
    const absl::StatusOr<bool> succeeded =
        ConcludeForCaller(*server, job, last.status(), state, *results);
    CleanUp(std::move(server), state, Exists(results->path() / kModelFile), /*may_go_on=*/false,
            *results);
    RETURN_IF_ERROR(succeeded.status());
    return *succeeded ? kExitDone : kExitFailed;
  }
  // Keep the state after an interrupt even without a stored round, as snapshots may hold much of
  // the first round.
  if (absl::IsCancelled(last.status())) return last.status();
  const absl::StatusOr<bool> wrote_model =
      last.ok() ? Conclude(*server, job, *last, state, *results) : last.status();
  // A new job that was refused as it began has nothing to go on from.
  const bool refused = began_at == 0 && absl::IsInvalidArgument(last.status());
  CleanUp(std::move(server), state, wrote_model.value_or(false), !refused, *results);
  RETURN_IF_ERROR(wrote_model.status());
  RETURN_IF_ERROR(LocalOutcomeOf(*last));
  return kExitDone;
}

}  // namespace

int RunJob(RunOptions options) {
  StopSignals signals;
  // The job's own log says it all.
  SetLogThreshold(Severity::kError);
  if (options.workers)
    options.overrides.push_back(absl::StrCat("workers.count=", *options.workers));
  int signal = 0;
  const absl::StatusOr<int> ended = Run(options, signals, signal);
  const int code = ended.ok() ? *ended : ExitCode(ended.status());
  return signal == 0 ? code : 128 + signal;
}

}  // namespace regatta
