#include "common/base/command_line.h"
#include "common/base/file.h"
#include "common/base/heap.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/rpc/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/credentials_command.h"
#include "coordinator/cli/run.h"
#include "coordinator/cli/serve.h"
#include "coordinator/cli/tensorboard.h"

namespace regatta {
namespace {

constexpr const char* kSetHelp = "Change a field of the job: --set optimizer.adamw.lr=0.01";

constexpr const char* kOverwriteHelp = "Replace another job's results in that folder";

void AddRun(Command& root, RunOptions& options) {
  root.Subcommand("run", "Train a job on this machine, with real worker processes",
                  [&] { return RunJob(options); })
      .Add("JOB.json", &options.job_file, "The job file")
      .Add("--set", &options.overrides, kSetHelp)
      .Add("--workers", &options.workers, "Sets workers.count")
      .Add("--processes", &options.processes, "Sets workers.processes, for a script")
      .AddSetting("--python", &options.python, "The interpreter that runs a script")
      .Add("--caller", &options.caller, "For regatta.init: the socket of the script that calls")
      .Add("--threads", &options.threads, "Threads per worker (default: the cores, shared out)")
      .Add("--device", &options.device, "The workers' device: auto, cpu, cuda or cuda:N")
      .Add("--plain", &options.plain, "On a GPU, use neither graphs nor our fused kernels")
      .Add("--data-dir", &options.data_dir, "Where data paths start (default: the job's folder)")
      .Add("--out", &options.out, "The folder for the results (default: runs/NAME)")
      .Add("--overwrite", &options.overwrite, kOverwriteHelp);
}

void AddServe(Command& root, ServeOptions& options) {
  options.state_dir = UserFolder("XDG_STATE_HOME", ".local/state") / "coordinator";
  Command serve =
      root.Subcommand("serve", "Run the coordinator", [&] { return ExitCode(Serve(options)); });
  options.ports.AddTo(serve);
  options.ports.AddSecurityTo(serve);
  serve.AddLogFormat();
  serve.AddSetting("--state-dir", &options.state_dir, "The folder for jobs and checkpoints")
      .AddSetting("--lighthouse", &options.lighthouse,
                  "HOST:PORT of a standalone lighthouse, as workers reach it too")
      .AddSetting("--lighthouse-token-file", &options.lighthouse_token_file,
                  "The token to show to it (default: `token` in --credentials)")
      .AddSetting("--heartbeat-timeout", &options.heartbeat_timeout,
                  "For the embedded lighthouse (default: 5s)")
      .AddSetting("--grace", &options.grace, "How long rounds in flight may go on after SIGTERM");
}

void AddCredentials(Command& root, CredentialsOptions& options) {
  root.Subcommand("credentials", "Make or renew a cluster's authority, certificates and tokens",
                  [&] { return ExitCode(MakeCredentials(options)); })
      .Add("DIR", &options.folder, "The folder to make, or add to")
      .Add("--host", &options.hosts, "A name or address of the coordinator or the lighthouse")
      .Add("--worker", &options.workers, "A worker's id, or the start of several and a *")
      .Add("--user", &options.users, "One who runs jobs of their own")
      .Add("--admin", &options.admins, "One who may also change anybody's job, and drain or evict")
      .Add("--viewer", &options.viewers, "One who only looks, such as Prometheus")
      .Add("--revoke", &options.revoked, "End this holder's tokens")
      .Add("--days", &options.days, "How long the new certificates last")
      .Add("--token-days", &options.token_days, "How long the new tokens last; 0 is for ever")
      .Add("--overlap", &options.overlap, "How long a replaced token still works");
}

absl::Status Connect(const Arguments& arguments) {
  RETURN_IF_ERROR(ParseAddress("--coordinator", arguments.coordinator).status());
  ASSIGN_OR_RETURN(const Credentials own, arguments.credentials.Resolve());
  return DialAs(own);
}

using Action = std::function<absl::Status(const Arguments&)>;

// Gives a function that adds a command which calls a coordinator.
auto ClientCommands(Command& root, Arguments& arguments) {
  return [&](const char* name, const Action& action, const char* description) {
    Command command = root.Subcommand(name, description, [&arguments, action] {
      const absl::Status ready = Connect(arguments);
      return ExitCode(ready.ok() ? action(arguments) : ready);
    });
    arguments.credentials.AddTo(command);
    return command.AddSetting("--coordinator", &arguments.coordinator,
                              "The coordinator's HOST:PORT");
  };
}

Command WithJson(Command command, Arguments& arguments) {
  return command.Add("--json", &arguments.json, "Print JSON");
}

void AddJobCommands(Command& root, Arguments& arguments) {
  const auto client = ClientCommands(root, arguments);
  const auto of_job = [&](const char* name, const Action& action, const char* description) {
    constexpr auto kLooking =
        std::to_array<std::string_view>({"status", "watch", "events", "logs"});
    const bool only_looking = std::ranges::count(kLooking, name) > 0;
    const auto identified = [&arguments, action, only_looking](const Arguments&) {
      const absl::Status found = commands::Identify(arguments, only_looking);
      return found.ok() ? action(arguments) : found;
    };
    return client(name, identified, description)
        .Add("JOB", &arguments.subject, "The job's id, its name or the start of its id");
  };
  const auto with_json = [&](Command command) { return WithJson(std::move(command), arguments); };
  const auto of_file = [&](Command command) {
    return command.Add("JOB.json", &arguments.subject, "The job file")
        .Add("--set", &arguments.overrides, kSetHelp);
  };
  const auto of_log = [&](Command command) {
    with_json(std::move(command))
        .Add("--worker", &arguments.worker, "Only what concerns this worker")
        .Add("--follow", &arguments.follow, "Go on until the job ends");
  };

  with_json(of_file(root.Subcommand("validate", "Check a job file, and print it with its defaults",
                                    [&] { return ExitCode(commands::Validate(arguments)); })))
      .Add("--data-dir", &arguments.data_dir,
           "Instead, read the job's data from here, and print its description");
  of_file(client("submit", commands::Submit, "Queue a job, and print its id"))
      .Add("--wait", &arguments.wait, "Show its progress until it ends");
  with_json(of_job("status", commands::Status, "Show where a job stands"));
  with_json(of_job("watch", commands::Watch, "Show a job's progress until it ends"));
  with_json(of_job("wait", commands::Wait, "Wait for a job to end; exit 0 if it succeeded"));
  of_log(of_job("events", commands::Events, "Show what has happened to a job"));
  of_log(of_job("logs", commands::Logs, "Show a job's events and its trainers' output"));
  of_job("pause", commands::Pause, "Store a checkpoint, stop a job for now, and free its workers");
  of_job("resume", commands::Resume, "Queue a job again, or with --set extend or retune it")
      .Add("--set", &arguments.overrides, kSetHelp);
  of_job("priority", commands::Priority, "Change a job's priority; higher leaves the queue first")
      .Add("PRIORITY", &arguments.priority, "A whole number");
  of_job("cancel", commands::Cancel, "End a job, and keep its checkpoints");
  of_job("delete", commands::Delete, "Remove a job that is not queued or running, with its files");
  of_job("download", commands::Download, "Write a job's model, metrics and summary")
      .Add("--out", &arguments.out, "The folder to write to (required)")
      .Add("--overwrite", &arguments.overwrite, kOverwriteHelp)
      .Add("--round", &arguments.round, "A stored round other than the latest")
      .Add("--best", &arguments.best,
           "The best stored round, by evaluation.best or the lowest loss");
  root.Subcommand("tensorboard", "Write a results folder's metrics for TensorBoard too",
                  [&] { return ExitCode(WriteTensorBoard(arguments.subject)); })
      .Add("RESULTS", &arguments.subject, "A folder that run, download or launch wrote");
}

void AddClusterCommands(Command& root, Arguments& arguments) {
  const auto client = ClientCommands(root, arguments);
  WithJson(client("list", commands::List, "List the jobs, with the settings in which they differ"),
           arguments)
      .Add("--state", &arguments.states, "Only those in these states, such as queued,running")
      .Add("--owner", &arguments.owner, "Only this user's")
      .Add("--name", &arguments.name, "Only those whose names start with this");
  WithJson(client("audit", commands::ShowAudit, "Show who did what, and the refused calls"),
           arguments)
      .Add("--user", &arguments.owner, "Only what this user did")
      .Add("--job", &arguments.name, "Only what concerns the jobs whose ids start with this");
  WithJson(client("workers", commands::Workers, "List the workers"), arguments);
  client("drain", commands::Drain, "Let a worker finish its task, then exit")
      .Add("WORKER", &arguments.subject, "The worker's id");
  client("evict", commands::Evict, "Take a worker's task away, and make it exit")
      .Add("WORKER", &arguments.subject, "The worker's id");
}

int Main(int argc, char** argv) {
  PrepareGrpc();
  TuneHeapForServing();
  Command root(
      "coordinator", "Queues training jobs, and combines the workers' updates.",
      "  coordinator run examples/quickstart.json\n"
      "  coordinator credentials keys --host hub.example.org --worker 'gpu-*' --admin ada\n"
      "  coordinator serve --listen 0.0.0.0:29520 --credentials keys/server\n"
      "  coordinator submit job.json --set strategy.fedavg.rounds=10 --wait\n"
      "  coordinator download JOB --out results");
  RunOptions run;
  ServeOptions serve;
  Arguments arguments;
  CredentialsOptions credentials;
  AddRun(root, run);
  AddServe(root, serve);
  AddCredentials(root, credentials);
  AddJobCommands(root, arguments);
  AddClusterCommands(root, arguments);
  return root.Run(argc, argv);
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) { regatta::FlushAndExit(regatta::Main(argc, argv)); }
