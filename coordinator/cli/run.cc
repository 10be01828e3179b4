#include "coordinator/cli/run.h"

#include <future>
#include <iostream>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/adapters.h"
#include "common/job/traits.h"
#include "common/json/print_message.h"
#include "common/results/results.h"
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

// runs/NAME, or runs/NAME-2 and so on, so that an earlier model is never overwritten unasked.
Path DefaultOut(const v1::JobSpec& spec) {
  const std::string name = Slug(spec.name());
  Path out = Path("runs") / name;
  for (int n = 2; HasModel(out); ++n) out = Path("runs") / absl::StrCat(name, "-", n);
  return out;
}

// The same for two runs exactly when the second may go on from the first.
absl::StatusOr<std::string> Fingerprint(Submission& submission, const Path& data_dir) {
  uint32_t crc = Crc32(PrintMessage(submission.spec, JsonStyle::kSettings) + data_dir.string());
  if (!submission.module.empty()) crc = Crc32(submission.module, crc);
  if (submission.init) {
    ASSIGN_OR_RETURN(const uint32_t weights, submission.init->Verify());
    crc = JoinCrc32(crc, weights, 1);
  }
  return absl::StrFormat("%08x", crc);
}

void MentionOtherStates(const Path& state) {
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(state.parent_path(), missing)) {
    if (entry.path() == state || !entry.path().filename().string().starts_with(".state-")) continue;
    std::cerr << "An unfinished run with other settings is left alone in " << entry.path().string()
              << ".\n";
  }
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
  LocalRun(StopSignals& signals, const Client& client, LocalWorkers& workers)
      : signals_(signals), client_(client), workers_(workers) {}

  // Cancelled: a signal arrived.
  absl::StatusOr<v1::JobStatus> Train(Submission& submission) {
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse started, AwaitWorkers(submission.spec));
    MentionPlainPath(submission.spec, started);
    WarnUnlessDevicesFit(submission.spec, started);
    // The state folder holds this one job, if it holds any.
    ASSIGN_OR_RETURN(const std::string id, client_.Submit(submission, "run"));
    ASSIGN_OR_RETURN(const v1::GetJobResponse job, client_.CallForJob(&Stub::GetJob, id));
    if (job.status().round() > 0)
      std::cerr << "Going on from round " << job.status().round() << ".\n";
    if (job.status().state() == v1::JOB_STATE_FAILED) {
      RETURN_IF_ERROR(client_.CallForJob(&Stub::ResumeJob, id).status());
    }
    Canceller canceller;
    auto last = std::async(std::launch::async, [&] { return FollowJob(client_, id, canceller); });
    absl::Status status;
    while (status.ok() && last.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      status = Step(/*starting=*/false);
    }
    canceller.Cancel();
    last.wait();
    RETURN_IF_ERROR(status);
    return last.get();
  }

  int signal() const { return signal_; }

 private:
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
  const Client& client_;
  LocalWorkers& workers_;
  int signal_ = 0;
};

// Writes what there is to write of a job that has ended, and says so.
absl::Status Conclude(const Client& client, const v1::JobSpec& spec, const v1::JobStatus& status,
                      const Path& out) {
  if (status.state() != v1::JOB_STATE_SUCCEEDED) {
    RETURN_IF_ERROR(WriteSummaryAlone(status, out));
    return OutcomeOf(status);
  }
  v1::DownloadRequest request;
  request.set_job_id(status.id());
  RETURN_IF_ERROR(DownloadResults(client, request, out).status());
  std::cout << DescribeResults(spec, status, out);
  return absl::OkStatus();
}

// The workers' folders may hold the only copy of the clients' private tensors, so they stay.
absl::Status KeepPrivateTensors(const v1::JobSpec& spec, const std::string& id, const Path& state,
                                const Path& out) {
  bool any = false;
  for (uint32_t client = 0; client < spec.workers().count(); ++client)
    any |= KeepsTensorsBack(spec, client);
  if (!any) return absl::OkStatus();
  std::error_code missing;
  for (const auto& worker : std::filesystem::directory_iterator(state / "workers", missing)) {
    const Path name = worker.path().filename();
    const Path own = worker.path() / (name.string() + ".private") / id;
    if (!Exists(own / kModelFile)) continue;
    RETURN_IF_ERROR(MakeFolders(out / "private" / name));
    RETURN_IF_ERROR(MoveModelFiles(own, out / "private" / name));
  }
  std::cout << "Those lack the private tensors. Each worker's whole model is in "
            << (out / "private").string() << "\n";
  return absl::OkStatus();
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
  const Path data_dir = options.data_dir.empty()
                            ? std::filesystem::absolute(options.job_file).parent_path()
                            : std::filesystem::absolute(options.data_dir);
  const Path out = options.out.empty() ? DefaultOut(submission.spec) : Path(options.out);
  if (std::error_code missing; !std::filesystem::is_directory(data_dir, missing)) {
    return absl::InvalidArgumentError("--data-dir: there is no folder " + data_dir.string() + ".");
  }
  RETURN_IF_ERROR(CheckResultsFolder(
      out, submission.spec, Path(options.job_file).parent_path() / UploadOf(submission.spec)));
  ASSIGN_OR_RETURN(const std::string fingerprint, Fingerprint(submission, data_dir));
  const Path state = std::filesystem::absolute(out / (".state-" + fingerprint));
  MentionOtherStates(state);

  ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                   Server::Start({.ports = {},
                                  .state_dir = state,
                                  .lighthouse = "",
                                  .heartbeat_timeout = kDefaultHeartbeatTimeout}));
  const Client client(server->address());
  absl::StatusOr<v1::JobStatus> last;
  {
    LocalWorkers workers(submission.spec,
                         {.coordinator = server->address(),
                          .threads = options.threads.value_or(std::max(1U, UsableCores() / count)),
                          .device = options.device,
                          .plain = options.plain,
                          .data_dir = data_dir.lexically_normal(),
                          .state_dir = state / "workers"});
    LocalRun run(signals, client, workers);
    last = run.Train(submission);
    signal = run.signal();
  }
  RETURN_IF_ERROR(last.status());
  absl::Status outcome = Conclude(client, submission.spec, *last, out);
  if (outcome.ok()) outcome = KeepPrivateTensors(submission.spec, last->id(), state, out);
  server.reset();
  if (outcome.ok() || last->round() == 0) {
    Discard(state);
  } else {
    std::cerr << "Round " << last->round() << " is kept in " << state.string()
              << ". The same command goes on from there; remove that folder to start afresh.\n";
  }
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
