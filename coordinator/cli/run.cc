#include "coordinator/cli/run.h"

#include <future>
#include <iostream>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/base/detached_stderr.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/adapters.h"
#include "common/job/traits.h"
#include "common/json/print_message.h"
#include "common/results/private_files.h"
#include "common/results/results.h"
#include "common/results/results_folder.h"
#include "coordinator/cli/download.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/local_workers.h"
#include "coordinator/cli/reports.h"
#include "coordinator/core/placement.h"
#include "coordinator/service/server.h"
#include "lighthouse/membership.h"

namespace regatta {
namespace {

using Stub = Client::Stub;

constexpr absl::Duration kPoll = absl::Milliseconds(10);
constexpr absl::Duration kStartPatience = absl::Minutes(10);
constexpr absl::Duration kQuietStart = absl::Seconds(5);
constexpr uint32_t kMaxLocalWorkers = 256;

// The same for two runs exactly when the second may go on from the first, wherever their files are.
// The name of a state folder of format 1 had `data_dir` in it too.
absl::StatusOr<std::string> Fingerprint(Submission& submission, const Path& data_dir = {}) {
  uint32_t crc = Crc32(PrintMessage(submission.spec, JsonStyle::kSettings) + data_dir.string());
  if (!submission.module.empty()) crc = Crc32(submission.module, crc);
  if (submission.init) {
    ASSIGN_OR_RETURN(const uint32_t weights, submission.init->Verify());
    crc = JoinCrc32(crc, weights, 1);
  }
  return absl::StrFormat("%08x", crc);
}

// Takes over the job's state of format 1, and says what other jobs have left.
absl::Status ReviewStates(Submission& submission, const Path& data_dir, const Path& state) {
  for (const Path& other : EntriesOf(state.parent_path())) {
    if (other == state || !other.filename().string().starts_with(kRunStatePrefix)) continue;
    ASSIGN_OR_RETURN(const std::string earlier, Fingerprint(submission, data_dir));
    if (!Exists(state) && other.filename() == absl::StrCat(kRunStatePrefix, earlier)) {
      RETURN_IF_ERROR(Rename(other, state));
    } else {
      std::cerr << "An unfinished run with other settings is in " << other.string() << ".\n";
    }
  }
  return absl::OkStatus();
}

void WarnUnlessDevicesFit(v1::JobSpec& spec, const v1::ListWorkersResponse& started) {
  std::vector<v1::WorkerInfo> infos(started.workers_size());
  Workers workers;
  for (const v1::WorkerStatus& worker : started.workers()) {
    v1::WorkerInfo& info = infos[workers.size()];
    info.set_id(worker.id());
    *info.mutable_device() = worker.device();
    *info.mutable_labels() = worker.labels();
    for (const std::string& capability : RequiredCapabilities(spec))
      info.add_capabilities(capability);
    workers.push_back(&info);
  }
  std::vector<uint32_t> slots(spec.workers().count());
  std::iota(slots.begin(), slots.end(), 0);
  const std::vector<std::string> owners(spec.workers().ids().begin(), spec.workers().ids().end());
  if (Match({spec, owners, {}}, slots, workers).size() == slots.size()) return;
  std::cerr << "warning: this machine cannot meet workers.devices. Going on with "
            << Printable(started.workers(0).device().name()) << ".\n";
  spec.mutable_workers()->clear_devices();
}

void MentionPlainPath(const v1::JobSpec& spec, v1::ListWorkersResponse started) {
  for (v1::WorkerStatus& worker : *started.mutable_workers()) {
    if (std::ranges::count(worker.device().tuned_models(), KindOf(spec.model())) > 0)
      worker.mutable_device()->clear_plain_reason();
  }
  std::cerr << FormatPlainReasons(started);
}

class LocalRun {
 public:
  LocalRun(StopSignals& signals, Server& server, LocalWorkers& workers,
           const ResultsFolder& results)
      : signals_(signals),
        server_(server),
        client_(server.address()),
        workers_(workers),
        results_(results) {}

  // Cancelled: a signal arrived.
  absl::StatusOr<v1::JobStatus> Train(Submission& submission) {
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse started, AwaitWorkers(submission.spec));
    MentionPlainPath(submission.spec, started);
    WarnUnlessDevicesFit(submission.spec, started);
    ASSIGN_OR_RETURN(const std::string id, SubmitOrResume(submission));
    Canceller canceller;
    auto last = std::async(std::launch::async, [&] { return FollowJob(client_, id, canceller); });
    absl::Status status;
    while (status.ok() && last.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      status = Step(/*starting=*/false);
      status.Update(CheckDataOnce(id));
    }
    // The hub has stored every round, and its workers have snapshots of the next.
    if (absl::IsCancelled(status) && IsMesh(submission.spec)) {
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
  // Results on other data are found to be in the way as soon as the job's own is known.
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
    // It is refused only if the last run ended while the job was pausing.
    if (client_.CallForJob(&Stub::ResumeJob, job.id()).ok()) return job.id();
    Pause(job.id());
    RETURN_IF_ERROR(client_.CallForJob(&Stub::ResumeJob, job.id()).status());
    return job.id();
  }

  // Until the mesh has stored what it has trained, or a second signal comes.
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
      if (std::cmp_equal(started.workers_size(), spec.workers().count())) return started;
      if (explained || MonotonicNow() < start + kQuietStart) continue;
      std::cerr << "Waiting for the workers. A GPU is checked before its first job.\n";
      explained = true;
    }
    return absl::DeadlineExceededError("the workers did not start within ten minutes.");
  }

  StopSignals& signals_;
  Server& server_;
  const Client client_;
  LocalWorkers& workers_;
  const ResultsFolder& results_;
  std::string data_;
  int signal_ = 0;
};

// The workers' folders hold the only copy of the clients' private tensors. Gives what to say of it.
absl::StatusOr<std::string> StagePrivateTensors(Server& server, const std::string& id,
                                                const Path& state, const Path& staging,
                                                const Path& out) {
  std::string text;
  for (const Path& worker : EntriesOf(state / "workers")) {
    const std::string name = worker.filename();
    const Path own = worker / (name + ".private") / id;
    for (const v1::JobRelease& release : server.Releases(name, id)) ApplyRelease(own, release);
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

// Writes what there is to write of a job that has ended, and says so.
absl::Status Conclude(Server& server, const v1::JobStatus& status, const Path& state,
                      ResultsFolder& results) {
  if (status.state() != v1::JOB_STATE_SUCCEEDED) {
    RETURN_IF_ERROR(results.WriteSummaryAlone(status));
    return OutcomeOf(status);
  }
  v1::DownloadRequest request;
  request.set_job_id(status.id());
  ASSIGN_OR_RETURN(const Path staging, results.Stage());
  ASSIGN_OR_RETURN(const v1::DownloadHeader header,
                   StageResults(Client(server.address()), request, staging));
  ASSIGN_OR_RETURN(const std::string of_private,
                   StagePrivateTensors(server, status.id(), state, staging, results.path()));
  RETURN_IF_ERROR(results.PublishStaged(server.DataDigest(status.id())));
  FlushStderr();
  std::cout << DescribeResults(header.job(), status, results.path()) << of_private
            << FormatLeftOut(status);
  return absl::OkStatus();
}

// Gives the job's last status.
absl::StatusOr<v1::JobStatus> TrainLocally(Server& server, Submission& submission,
                                           const LocalWorkers::Options& options,
                                           const ResultsFolder& results, StopSignals& signals,
                                           int& signal) {
  LocalWorkers workers(submission.spec, options);
  LocalRun run(signals, server, workers, results);
  absl::StatusOr<v1::JobStatus> last = run.Train(submission);
  signal = run.signal();
  return last;
}

// The round that the state folder's job has stored. The folder is removed in the end, so this is
// FailedPrecondition if it has files of which the coordinator knows nothing.
absl::StatusOr<uint64_t> StoredRound(const Server& server, const Path& state) {
  ASSIGN_OR_RETURN(const v1::ListJobsResponse stored,
                   Client(server.address()).Call(&Stub::ListJobs, v1::ListJobsRequest()));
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

absl::Status Run(const RunOptions& options, StopSignals& signals, int& signal) {
  ASSIGN_OR_RETURN(Submission submission, LoadSubmission(options.job_file, options.overrides));
  if (submission.spec.model().has_external()) {
    return absl::InvalidArgumentError(
        "an external model needs your own workers. Start them beside `coordinator serve`, and use "
        "`coordinator submit`.");
  }
  const uint32_t count = submission.spec.workers().count();
  if (count > kMaxLocalWorkers || options.threads == 0U) {
    return absl::InvalidArgumentError(absl::StrCat("run starts at most ", kMaxLocalWorkers,
                                                   " workers, each with at least 1 thread."));
  }
  ASSIGN_OR_RETURN(const Path data_dir, DataFolderOf(options));
  ASSIGN_OR_RETURN(const std::string fingerprint, Fingerprint(submission));
  const Claimant claimant{"run:" + fingerprint, submission.spec,
                          InputsOf(submission.spec, options.job_file, data_dir), options.overwrite};
  ASSIGN_OR_RETURN(const std::unique_ptr<ResultsFolder> results,
                   ResultsFolder::Open(options.out.empty()
                                           ? ResultsFolder::Default(claimant, /*unfinished=*/true)
                                           : Path(options.out),
                                       claimant));
  const Path state =
      std::filesystem::absolute(results->path() / absl::StrCat(kRunStatePrefix, fingerprint));
  RETURN_IF_ERROR(ReviewStates(submission, data_dir, state));
  RETURN_IF_ERROR(MakePrivateFolders(state));
  MakePrivate(state);
  ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                   Server::Start({.ports = {},
                                  .state_dir = state,
                                  .lighthouse = "",
                                  .heartbeat_timeout = kDefaultHeartbeatTimeout}));
  ASSIGN_OR_RETURN(const uint64_t began_at, StoredRound(*server, state));
  RETURN_IF_ERROR(results->Claim());
  const absl::StatusOr<v1::JobStatus> last =
      TrainLocally(*server, submission,
                   {.coordinator = server->address(),
                    .threads = options.threads.value_or(std::max(1U, UsableCores() / count)),
                    .device = options.device,
                    .plain = options.plain,
                    .data_dir = data_dir.lexically_normal(),
                    .state_dir = state / "workers"},
                   *results, signals, signal);
  // Snapshots may hold much of a first round.
  if (absl::IsCancelled(last.status())) return last.status();
  absl::Status outcome = last.ok() ? Conclude(*server, *last, state, *results) : last.status();
  // A new job that was refused as it began has nothing to go on from. What cannot be asked about
  // may.
  const bool refused = began_at == 0 && absl::IsInvalidArgument(last.status());
  const uint64_t round = outcome.ok() || refused ? 0 : StoredRound(*server, state).value_or(1);
  server.reset();
  if (round > 0) {
    std::cerr << "Round " << round << " is kept in " << state.string()
              << ". The same command goes on from there; remove that folder to start afresh.\n";
    return outcome;
  }
  Discard(state);
  if (!outcome.ok()) results->Abandon();
  return outcome;
}

}  // namespace

int RunJob(RunOptions options) {
  StopSignals signals;
  // The job's own log says it all.
  SetLogThreshold(Severity::kError);
  if (options.workers)
    options.overrides.push_back(absl::StrCat("workers.count=", *options.workers));
  int signal = 0;
  const int code = ExitCode(Run(options, signals, signal));
  return signal == 0 ? code : 128 + signal;
}

}  // namespace regatta
