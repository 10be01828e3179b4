#include "coordinator/cli/commands.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/process.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/results/results_folder.h"
#include "coordinator/cli/download.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/reports.h"

namespace regatta::commands {
namespace {

using Stub = CoordinatorClient::Stub;

template <typename Message>
void Print(const Arguments& arguments, const Message& message,
           std::string (*format)(const Message&)) {
  std::cout << (arguments.json ? PrintMessage(message, JsonStyle::kReport) : format(message));
}

absl::Status Follow(const CoordinatorClient& client, const std::string& job_id, bool print_status) {
  Canceller never;
  ASSIGN_OR_RETURN(const v1::JobStatus last, FollowJob(client, job_id, never));
  if (print_status) {
    std::cout << FormatStatus(last);
  } else {
    std::cerr << FormatFaults(last);
  }
  return OutcomeOf(last);
}

// Prints notes on what a user may not expect of a job's results.
void MentionExports(const v1::JobSpec& spec) {
  if (!spec.model().has_lora()) return;
  std::string unmergeable;
  bool kept_back = false;
  for (uint32_t client = 0; client < spec.workers().count(); ++client) {
    if (unmergeable.empty()) unmergeable = WhyNotPeft(spec, client);
    kept_back |= KeepsTensorsBack(spec, client);
  }
  if (!unmergeable.empty())
    std::cerr << "note: model.lora.experts: " << unmergeable
              << ". That needs one expert, and regatta.load opens any.\n";
  if (kept_back)
    std::cerr << "note: private tensors stay in each worker's --state-dir, until the job is "
                 "deleted. To download whole "
                 "models, set strategy.personalized.export_private.\n";
}

absl::Status PrintLog(const Arguments& arguments, bool events_only) {
  const CoordinatorClient client(arguments.coordinator);
  v1::ReadLogRequest unread;
  unread.set_job_id(arguments.subject);
  unread.set_events_only(events_only);
  unread.set_worker(arguments.worker);
  const auto print = [&] {
    return client.ReadLog(unread, [&](const v1::LogEntry& entry) {
      std::cout << (arguments.json ? PrintMessage(entry, JsonStyle::kReportLine)
                                   : FormatEntry(entry))
                << std::flush;
    });
  };
  if (arguments.follow) {
    Canceller never;
    // What cannot be read now is read with the next status, or below.
    const auto on_status = [&](const v1::JobStatus&) { print().IgnoreError(); };
    RETURN_IF_ERROR(client.Watch(arguments.subject, never, on_status).status());
  }
  RETURN_IF_ERROR(print());
  if (!arguments.worker.empty() && unread.after_sequence() == 0) {
    std::cerr << "This job's log has nothing of a worker " << Quoted(arguments.worker)
              << ". `coordinator status` lists its workers.\n";
  }
  return absl::OkStatus();
}

template <typename Method>
absl::Status Control(const Arguments& arguments, Method method, std::string_view done) {
  RETURN_IF_ERROR(
      CoordinatorClient(arguments.coordinator).CallForJob(method, arguments.subject).status());
  std::cerr << "Job " << arguments.subject << " is " << done << ".\n";
  return absl::OkStatus();
}

template <typename Request, typename Method>
absl::Status Dismiss(const Arguments& arguments, Method method, std::string_view outlook) {
  Request request;
  request.set_worker_id(arguments.subject);
  RETURN_IF_ERROR(CoordinatorClient(arguments.coordinator).Call(method, request).status());
  std::cerr << "Worker " << arguments.subject << " " << outlook << ".\n";
  return absl::OkStatus();
}

// Only a worker can read data, so `worker describe` replaces this process. This function returns
// only if that fails.
absl::Status DescribeData(const Arguments& arguments) {
  std::vector<std::string> words = {ProgramFolder() / "worker", "describe",
                                    "--data-dir=" + arguments.data_dir};
  for (const std::string& setting : arguments.overrides) words.push_back("--set=" + setting);
  if (arguments.json) words.emplace_back("--json");
  words.insert(words.end(), {"--", arguments.subject});
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  execv(pointers[0], pointers.data());
  return FileError(errno, "run", words[0]);
}

absl::Status Change(const Arguments& arguments, const std::vector<std::string>& settings,
                    bool resume) {
  v1::ChangeJobRequest request;
  request.set_job_id(arguments.subject);
  for (const std::string& setting : settings) {
    RETURN_IF_ERROR(Prefixed("--set", DecodeText(setting).status()));
    request.add_settings(setting);
  }
  request.set_resume(resume);
  ASSIGN_OR_RETURN(const v1::ChangeJobResponse response,
                   CoordinatorClient(arguments.coordinator).Call(&Stub::ChangeJob, request));
  for (const std::string& change : response.changes())
    std::cerr << "Changed " << Printable(change) << ".\n";
  if (response.changes().empty()) std::cerr << "The job has those settings already.\n";
  if (!resume) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const v1::GetJobResponse job,
      CoordinatorClient(arguments.coordinator).CallForJob(&Stub::GetJob, arguments.subject));
  std::cerr << "Job " << arguments.subject << " is "
            << (HasEnded(job.status().state()) ? "finished" : "resumed") << ".\n";
  return absl::OkStatus();
}

absl::StatusOr<v1::JobState> StateNamed(std::string_view name) {
  std::vector<std::string> names;
  for (int state = v1::JOB_STATE_QUEUED; state <= v1::JobState_MAX; ++state) {
    if (names.emplace_back(StateName(static_cast<v1::JobState>(state))) == name)
      return static_cast<v1::JobState>(state);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--state: ", Quoted(name), " is not known. ", SuggestChoice(name, names)));
}

}  // namespace

absl::Status Identify(Arguments& arguments, bool only_looking) {
  const absl::StatusOr<v1::GetJobResponse> job =
      CoordinatorClient(arguments.coordinator).CallForJob(&Stub::GetJob, arguments.subject);
  if (job.ok() && !only_looking) RETURN_IF_ERROR(CheckNamesWhole(arguments.subject, job->status()));
  if (job.ok()) arguments.subject = job->status().id();
  // A job whose record is damaged can still be deleted.
  return absl::IsDataLoss(job.status()) ? absl::OkStatus() : job.status();
}

absl::Status Validate(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Submission submission,
                   LoadSubmission(arguments.subject, arguments.overrides));
  if (!arguments.data_dir.empty() && IsScript(submission.spec)) {
    return absl::InvalidArgumentError(
        "--data-dir: a script reads its own data, so there is none to describe. Leave the flag "
        "out, or try the script with `python`.");
  }
  if (!arguments.data_dir.empty()) return DescribeData(arguments);
  if (!arguments.json) std::cerr << arguments.subject << " is valid. With its defaults:\n";
  std::cout << PrintMessage(submission.spec, JsonStyle::kSettings);
  MentionExports(submission.spec);
  return absl::OkStatus();
}

absl::Status Submit(const Arguments& arguments) {
  ASSIGN_OR_RETURN(Submission submission, LoadSubmission(arguments.subject, arguments.overrides));
  const CoordinatorClient client(arguments.coordinator);
  const std::string request_id = absl::StrCat(absl::Hex(UniqueNumber()), absl::Hex(UniqueNumber()));
  ASSIGN_OR_RETURN(const std::string id, client.Submit(submission, request_id));
  std::cout << id << '\n' << std::flush;
  if (arguments.wait)
    std::cerr << "Ctrl-C stops watching; `coordinator cancel " << id << "` stops the job.\n";
  return arguments.wait ? Follow(client, id, /*print_status=*/false) : absl::OkStatus();
}

absl::Status Status(const Arguments& arguments) {
  ASSIGN_OR_RETURN(
      const v1::GetJobResponse job,
      CoordinatorClient(arguments.coordinator).CallForJob(&Stub::GetJob, arguments.subject));
  Print(arguments, job.status(), FormatStatus);
  return absl::OkStatus();
}

absl::Status Watch(const Arguments& arguments) {
  const CoordinatorClient client(arguments.coordinator);
  if (!arguments.json) return Follow(client, arguments.subject, /*print_status=*/true);
  Canceller never;
  std::string shown;
  ASSIGN_OR_RETURN(const v1::JobStatus last,
                   client.Watch(arguments.subject, never, [&](const v1::JobStatus& status) {
                     std::string line = PrintMessage(status, JsonStyle::kReportLine);
                     if (line != shown) std::cout << (shown = std::move(line)) << std::flush;
                   }));
  return OutcomeOf(last);
}

absl::Status Wait(const Arguments& arguments) {
  // It is quiet while the job works, and says so once when it does not.
  bool was_held_up = false;
  const auto on_status = [&](const v1::JobStatus& status) {
    const bool held_up = status.state() == v1::JOB_STATE_PAUSED || !status.waiting_for().empty();
    if (!std::exchange(was_held_up, held_up) && held_up) {
      std::cerr << "The job is " << FormatActivity(status) << ".\n";
    }
  };
  Canceller never;
  ASSIGN_OR_RETURN(
      const v1::JobStatus last,
      CoordinatorClient(arguments.coordinator).Watch(arguments.subject, never, on_status));
  Print(arguments, last, FormatStatus);
  return OutcomeOf(last);
}

absl::Status Events(const Arguments& arguments) { return PrintLog(arguments, true); }
absl::Status Logs(const Arguments& arguments) { return PrintLog(arguments, false); }

absl::Status Pause(const Arguments& arguments) {
  const CoordinatorClient client(arguments.coordinator);
  // The call returns after 20 s, even if a mesh is still storing its checkpoint.
  for (bool said = false;; said = true) {
    RETURN_IF_ERROR(client.CallForJob(&Stub::PauseJob, arguments.subject).status());
    ASSIGN_OR_RETURN(const v1::GetJobResponse job,
                     client.CallForJob(&Stub::GetJob, arguments.subject));
    if (job.status().state() != v1::JOB_STATE_RUNNING) {
      std::cerr << "Job " << arguments.subject << " is " << StateName(job.status().state())
                << ".\n";
      return absl::OkStatus();
    }
    if (!said) std::cerr << "The job is " << FormatActivity(job.status()) << ".\n";
  }
}

absl::Status Resume(const Arguments& arguments) {
  if (arguments.overrides.empty()) return Control(arguments, &Stub::ResumeJob, "resumed");
  return Change(arguments, arguments.overrides, /*resume=*/true);
}

absl::Status Priority(const Arguments& arguments) {
  return Change(arguments, {"priority=" + arguments.priority}, /*resume=*/false);
}

absl::Status Cancel(const Arguments& arguments) {
  return Control(arguments, &Stub::CancelJob, "cancelled");
}

absl::Status Delete(const Arguments& arguments) {
  return Control(arguments, &Stub::DeleteJob, "deleted");
}

absl::Status Download(const Arguments& arguments) {
  if (arguments.out.empty()) return absl::InvalidArgumentError("download needs --out DIR.");
  if (arguments.best && arguments.round) {
    return absl::InvalidArgumentError("--round and --best exclude each other.");
  }
  v1::DownloadRequest request;
  request.set_job_id(arguments.subject);
  if (arguments.best) request.set_best(true);
  if (arguments.round) request.set_round(*arguments.round);
  const CoordinatorClient client(arguments.coordinator);
  ASSIGN_OR_RETURN(const v1::GetJobResponse job,
                   client.CallForJob(&Stub::GetJob, arguments.subject));
  // Where the job's file was is not known here, so its paths are tried from this folder.
  ASSIGN_OR_RETURN(
      const std::unique_ptr<ResultsFolder> results,
      ResultsFolder::Open(arguments.out, {"job:" + job.status().id(), job.job(),
                                          InputsOf(job.job(), "", "."), arguments.overwrite}));
  ASSIGN_OR_RETURN(const Path staging, results->Stage());
  ASSIGN_OR_RETURN(const v1::DownloadHeader header, StageResults(client, request, staging));
  RETURN_IF_ERROR(results->PublishStaged(""));
  const v1::JobStatus& status = header.status();
  std::cerr << "Round " << status.round() << " of job " << status.id() << " is in " << arguments.out
            << ".\n"
            << FormatLeftOut(status);
  for (uint32_t client = 0; client < header.job().workers().count(); ++client) {
    if (!KeepsTensorsBack(header.job(), client)) continue;
    std::cerr << "It lacks the clients' private tensors. Each whole model is in its worker's "
                 "--state-dir, in ID.private/"
              << status.id() << ", and is removed if the job is deleted.\n";
    break;
  }
  return absl::OkStatus();
}

absl::Status List(const Arguments& arguments) {
  v1::ListJobsRequest request;
  for (const std::string& list : arguments.states) {
    for (const std::string_view name : absl::StrSplit(list, ',')) {
      ASSIGN_OR_RETURN(const v1::JobState state, StateNamed(name));
      request.add_states(state);
    }
  }
  request.set_owner(arguments.owner);
  request.set_name(arguments.name);
  ASSIGN_OR_RETURN(const v1::ListJobsResponse jobs,
                   CoordinatorClient(arguments.coordinator).Call(&Stub::ListJobs, request));
  Print(arguments, jobs, FormatJobs);
  return absl::OkStatus();
}

absl::Status Workers(const Arguments& arguments) {
  ASSIGN_OR_RETURN(
      const v1::ListWorkersResponse workers,
      CoordinatorClient(arguments.coordinator).Call(&Stub::ListWorkers, v1::ListWorkersRequest()));
  Print(arguments, workers, FormatWorkers);
  return absl::OkStatus();
}

absl::Status ShowAudit(const Arguments& arguments) {
  const CoordinatorClient client(arguments.coordinator);
  for (v1::ReadAuditRequest unread;;) {
    ASSIGN_OR_RETURN(const v1::ReadAuditResponse page, client.Call(&Stub::ReadAudit, unread));
    if (page.entries().empty()) return absl::OkStatus();
    for (const v1::AuditEntry& entry : page.entries()) {
      unread.set_after_sequence(entry.sequence());
      if (!entry.subject().starts_with(arguments.name) ||
          (!arguments.owner.empty() && entry.actor() != arguments.owner))
        continue;
      std::cout << (arguments.json ? PrintMessage(entry, JsonStyle::kReportLine)
                                   : FormatEntry(entry));
    }
  }
}

absl::Status Drain(const Arguments& arguments) {
  return Dismiss<v1::DrainWorkerRequest>(arguments, &Stub::DrainWorker, "exits after its task");
}

absl::Status Evict(const Arguments& arguments) {
  return Dismiss<v1::EvictWorkerRequest>(arguments, &Stub::EvictWorker, "is evicted");
}

}  // namespace regatta::commands
