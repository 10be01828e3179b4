#include "common/base/command_line.h"
#include "common/base/file.h"
#include "common/rpc/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/run.h"
#include "coordinator/cli/serve.h"

namespace regatta {
namespace {

constexpr const char* kSetHelp = "Change a field of the job: --set optimizer.adamw.lr=0.01";

void AddRun(Command& root, RunOptions& options) {
  root.Subcommand("run", "Train a job on this machine, with real worker processes",
                  [&] { return RunJob(options); })
      .Add("JOB.json", &options.job_file, "The job file")
      .Add("--set", &options.overrides, kSetHelp)
      .Add("--workers", &options.workers, "Sets workers.count")
      .Add("--threads", &options.threads, "Threads per worker (default: the cores, shared out)")
      .Add("--data-dir", &options.data_dir, "Where data paths start (default: the job's folder)")
      .Add("--out", &options.out, "The folder for the results (default: runs/NAME)");
}

void AddServe(Command& root, ServeOptions& options) {
  options.state_dir = UserFolder("XDG_STATE_HOME", ".local/state") / "coordinator";
  Command serve =
      root.Subcommand("serve", "Run the coordinator", [&] { return ExitCode(Serve(options)); });
  options.ports.AddTo(serve);
  serve.AddSetting("--state-dir", &options.state_dir, "The folder for jobs and checkpoints")
      .AddSetting("--lighthouse", &options.lighthouse,
                  "HOST:PORT of a standalone lighthouse, as workers reach it too")
      .AddSetting("--heartbeat-timeout", &options.heartbeat_timeout,
                  "For the embedded lighthouse (default: 5s)")
      .AddSetting("--grace", &options.grace, "How long rounds in flight may go on after SIGTERM");
}

void AddClientCommands(Command& root, Arguments& arguments) {
  using Action = absl::Status (*)(const Arguments&);
  const auto client = [&](const char* name, Action action, const char* description) {
    Command command = root.Subcommand(name, description, [&arguments, action] {
      const absl::Status address = ParseAddress("--coordinator", arguments.coordinator).status();
      return ExitCode(address.ok() ? action(arguments) : address);
    });
    return command.AddSetting("--coordinator", &arguments.coordinator,
                              "The coordinator's HOST:PORT");
  };
  const auto of_job = [&](const char* name, Action action, const char* description) {
    return client(name, action, description).Add("JOB", &arguments.subject, "The job's id");
  };
  const auto with_json = [&](Command command) {
    return command.Add("--json", &arguments.json, "Print JSON");
  };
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
                                    [&] { return ExitCode(commands::Validate(arguments)); })));
  of_file(client("submit", commands::Submit, "Queue a job, and print its id"))
      .Add("--wait", &arguments.wait, "Show its progress until it ends");
  with_json(of_job("status", commands::Status, "Show where a job stands"));
  with_json(of_job("watch", commands::Watch, "Show a job's progress until it ends"));
  with_json(of_job("wait", commands::Wait, "Wait for a job to end; exit 0 if it succeeded"));
  of_log(of_job("events", commands::Events, "Show what has happened to a job"));
  of_log(of_job("logs", commands::Logs, "Show a job's events and its trainers' output"));
  of_job("pause", commands::Pause, "Stop a job for now, and free its workers");
  of_job("resume", commands::Resume, "Queue a paused, failed or cancelled job again");
  of_job("cancel", commands::Cancel, "End a job, and keep its checkpoints");
  of_job("delete", commands::Delete, "Remove a job that is not queued or running, with its files");
  of_job("download", commands::Download, "Write a job's model, metrics and summary")
      .Add("--out", &arguments.out, "The folder to write to (required)")
      .Add("--round", &arguments.round, "A stored round other than the latest")
      .Add("--best", &arguments.best, "The checkpoint with the lowest evaluation loss");
  with_json(client("list", commands::List, "List the jobs"));
  with_json(client("workers", commands::Workers, "List the workers"));
  client("drain", commands::Drain, "Let a worker finish its task, then exit")
      .Add("WORKER", &arguments.subject, "The worker's id");
  client("evict", commands::Evict, "Take a worker's task away, and make it exit")
      .Add("WORKER", &arguments.subject, "The worker's id");
}

int Main(int argc, char** argv) {
  QuietenGrpc();
  Command root("coordinator", "Queues training jobs, and combines the workers' updates.",
               "  coordinator run examples/quickstart.json\n"
               "  coordinator serve\n"
               "  coordinator submit job.json --set strategy.fedavg.rounds=10 --wait\n"
               "  coordinator download JOB --out results");
  RunOptions run;
  ServeOptions serve;
  Arguments arguments;
  AddRun(root, run);
  AddServe(root, serve);
  AddClientCommands(root, arguments);
  return root.Run(argc, argv);
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) { return regatta::Main(argc, argv); }
