#include <sys/stat.h>

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/command_line.h"
#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/supervisor.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "common/rpc/listeners.h"
#include "engine/mesh/probe_port.h"
#include "worker/daemon/daemon.h"
#include "worker/daemon/default_id.h"
#include "worker/daemon/device.h"
#include "worker/daemon/digest_command.h"
#include "worker/daemon/script_flags.h"
#include "worker/daemon/site_flags.h"
#include "worker/daemon/training_flags.h"
#include "worker/host/command.h"
#include "worker/host/script_rank.h"
#include "worker/launch/command.h"
#include "worker/native/check/command.h"
#include "worker/native/check/proof.h"
#include "worker/native/commands/describe.h"
#include "worker/native/commands/merge.h"
#include "worker/native/commands/predict.h"
#include "worker/native/commands/tokenize.h"

namespace regatta {
namespace {

constexpr size_t kMaxLabels = 64;
constexpr size_t kMaxLabelBytes = 513;

struct Flags {
  std::string coordinator = kDefaultCoordinator;
  std::string id;
  std::optional<uint32_t> local_rank;
  SiteFlags site;
  std::string state_dir = UserFolder("XDG_STATE_HOME", ".local/state") / "worker";
  std::vector<std::string> labels;
  std::string advertise;
  bool open_mesh = false;
  TrainingFlags training;
  ScriptFlags scripts;
  absl::Duration grace = absl::Seconds(25);
  absl::Duration exit_when_idle = absl::InfiniteDuration();
  bool quiet = false;
  ListenOptions ports;
  Credentials credentials;
};

absl::StatusOr<v1::WorkerInfo> DescribeSelf(const Flags& flags) {
  RETURN_IF_ERROR(Prefixed("--id", CheckId(flags.id)));
  v1::WorkerInfo self;
  self.set_id(flags.id);
  self.set_incarnation(UniqueNumber());
  self.set_version(REGATTA_VERSION);
  for (const std::string& capability : KnownCapabilities()) {
    // A job's own code (a script or TorchScript) runs only if the flag for that kind of code is
    // set.
    if ((flags.site.allow_torchscript || capability != "model:torchscript") &&
        !IsScriptCapability(capability))
      self.add_capabilities(capability);
  }
  if (!flags.site.data_dir.empty() || flags.site.allow_any_path) self.add_capabilities("data_dir");
  for (const std::string& label : flags.labels) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(label, absl::MaxSplits('=', 1));
    if (parts.first.empty() || parts.second.empty() || Printable(label, kMaxLabelBytes) != label ||
        flags.labels.size() > kMaxLabels) {
      return absl::InvalidArgumentError(absl::StrCat("--label: ", Quoted(label),
                                                     " is not one of at most ", kMaxLabels,
                                                     " short KEY=VALUE pairs."));
    }
    (*self.mutable_labels())[parts.first] = parts.second;
  }
  return self;
}

// The address on which this worker listens for mesh peers. An empty result stands for the address
// that faces the lighthouse.
absl::StatusOr<std::string> HostForPeers(const Flags& flags) {
  const bool open = flags.open_mesh || flags.ports.insecure;
  if (flags.advertise.empty()) return open ? "" : "127.0.0.1";
  const std::string text = Address{flags.advertise, 0}.ToString();
  // ToString puts brackets round a host that holds a colon, so HOST:PORT would pass for an IPv6
  // address.
  if (!ParseAddress("", text).ok() || std::ranges::count(flags.advertise, ':') == 1 ||
      flags.advertise == "0.0.0.0" || flags.advertise == "::") {
    return absl::InvalidArgumentError("--advertise: " + Quoted(flags.advertise) +
                                      " is not a name or address of one host, without a port.");
  }
  if (!Address{flags.advertise, 0}.IsLoopback() && !open) {
    return absl::InvalidArgumentError(
        "--advertise: a mesh's gradients are neither encrypted nor authenticated. Add --open-mesh "
        "if you trust the network, or use hub jobs.");
  }
  const absl::Status own = ProbePort::Open(flags.advertise, "").status();
  if (!own.ok()) return absl::InvalidArgumentError(own.message());
  return flags.advertise;
}

void WithdrawBuiltinModels(std::string_view why, v1::WorkerInfo& self) {
  const auto builtin = std::ranges::remove_if(*self.mutable_capabilities(), [](const auto& name) {
    return name.starts_with("model:") && !IsScriptCapability(name);
  });
  self.mutable_capabilities()->erase(builtin.begin(), builtin.end());
  self.set_builtin_refusal(why);
  *self.mutable_device() = self.script_device();
}

// Records the device for the built-in models. If there is no usable one, a worker that runs scripts
// goes on without those models. Any other worker would be of no use, so it gets the error.
absl::Status TakeDevice(const Flags& flags, const absl::StatusOr<v1::Device>& device,
                        v1::WorkerInfo& self) {
  if (device.ok()) {
    *self.mutable_device() = *device;
  } else if (flags.scripts.any() && !absl::IsCancelled(device.status())) {
    LogInfo("it takes only scripts, as ", device.status().message());
    WithdrawBuiltinModels(device.status().message(), self);
  } else {
    return device.status();
  }
  return absl::OkStatus();
}

// Sets what the worker trains, and on which device.
absl::Status ChooseWork(const Flags& flags, DaemonConfig& config) {
  v1::WorkerInfo& self = config.self;
  if (flags.scripts.caller) {
    ASSIGN_OR_RETURN(Caller caller, Caller::Meet(static_cast<int>(*flags.scripts.caller)));
    const v1::Device& own = caller.introduction().device();
    *self.mutable_script_device() = own.kind() == "cuda" ? own : ProbeCpu();
    *config.trainer.mutable_script_device() = self.script_device();
    self.add_capabilities(caller.introduction().capability());
    WithdrawBuiltinModels("it trains for one Python program.", self);
    config.trainer.set_has_caller(true);
    config.caller = std::move(caller);
    return absl::OkStatus();
  }
  const uint32_t local_rank = flags.local_rank.value_or(0);
  RETURN_IF_ERROR(flags.scripts.ApplyTo(flags.training.device, local_rank, config.trainer, self));
  if (flags.scripts.script_dir.empty())
    return TakeDevice(flags, flags.training.FindDevice(local_rank), self);
  WithdrawBuiltinModels("it trains for one script.", self);
  return absl::OkStatus();
}

absl::StatusOr<DaemonConfig> Configure(const Flags& flags) {
  RETURN_IF_ERROR(ParseAddress("--coordinator", flags.coordinator).status());
  DaemonConfig config{.self = {}, .trainer = {}, .agent = {flags.grace, flags.exit_when_idle}};
  ASSIGN_OR_RETURN(config.self, DescribeSelf(flags));
  internal::TrainerConfig& trainer = config.trainer;
  ASSIGN_OR_RETURN(trainer, flags.training.Check(flags.site.data_dir, UsableCores()));
  RETURN_IF_ERROR(ChooseWork(flags, config));
  *trainer.mutable_device() = config.self.device();
  trainer.set_coordinator(flags.coordinator);
  ASSIGN_OR_RETURN(const Credentials own, flags.credentials.Resolve());
  RETURN_IF_ERROR(DialAs(own));
  trainer.set_tls_ca(own.ca);
  trainer.set_tls_cert(own.cert);
  trainer.set_tls_key(own.key);
  trainer.set_token_file(own.token_file);
  trainer.set_worker(config.self.id());
  trainer.set_incarnation(config.self.incarnation());
  ASSIGN_OR_RETURN(*trainer.mutable_advertise(), HostForPeers(flags));
  trainer.set_snapshot_path(Path(flags.state_dir) / (flags.id + ".snapshot"));
  trainer.set_private_dir(Path(flags.state_dir) / (flags.id + ".private"));
  trainer.set_outputs_dir(Path(flags.state_dir) / (flags.id + ".outputs"));
  trainer.set_log_path(Path(flags.state_dir) / (flags.id + ".log.jsonl"));
  trainer.set_ledger_path(Path(flags.state_dir) / (flags.id + ".ledger"));
  RETURN_IF_ERROR(flags.site.ApplyTo({flags.state_dir, flags.credentials.folder}, trainer));
  // Releases that wrote state folders of format 1 left these paths' permissions to the umask.
  for (const std::string& own : {trainer.snapshot_path(), trainer.private_dir()}) MakePrivate(own);
  return config;
}

absl::Status Serve(Flags flags) {
  // The worker's trainers inherit this mask.
  umask(S_IRWXG | S_IRWXO);
  PrepareGrpc();
  StopSignals signals;
  if (flags.quiet) SetLogThreshold(Severity::kError);
  DefaultId fallback;
  if (flags.id.empty())
    flags.id = (fallback = ClaimDefaultId(flags.state_dir, flags.site.data_dir)).id;
  ASSIGN_OR_RETURN(DaemonConfig config, Configure(flags));
  ASSIGN_OR_RETURN(const ListenOptions ports, flags.ports.Resolve());
  SetLogFields({.worker = flags.id});
  LogInfo("starting on ", config.self.device().name(), " with ",
          Counted(config.trainer.threads(), "thread"));
  const internal::TrainerConfig trainer = config.trainer;
  v1::WorkerInfo self = config.self;
  Daemon daemon(std::move(config));
  if (trainer.has_caller()) return daemon.Run(self, signals);
  const Probes probes{.ready = [&] { return daemon.Ready(); },
                      .collect = [&](Metrics& metrics) { daemon.Collect(metrics); }};
  ASSIGN_OR_RETURN(const auto listeners, Listeners::Start(ports, {}, probes));
  NotifySupervisor("READY=1");
  if (self.builtin_refusal().empty()) {
    const auto interrupted = [&] { return signals.Await(absl::ZeroDuration()) != 0; };
    const absl::Status proven = TakeDevice(flags, ProveDevice(trainer, interrupted), self);
    if (!proven.ok()) return absl::IsCancelled(proven) ? absl::OkStatus() : proven;
  }
  return daemon.Run(self, signals);
}

int LaunchRank(int argc, char** argv) { return Launch(argc, argv, HostLaunchedScript); }

int Main(int argc, char** argv) {
  // torch.distributed.launch puts this flag straight after the program's name.
  if (argc > 2 && std::string_view(argv[2]) == "launch" &&
      absl::StartsWith(absl::StrReplaceAll(argv[1], {{"_", "-"}}), "--local-rank=")) {
    std::swap(argv[1], argv[2]);
  }
  const std::map<std::string_view, int (*)(int, char**)> subcommands = {
      {"check", Check},      {"describe", DescribeData},  {"launch", LaunchRank},
      {"host", HostScripts}, {"digest", PrintCodeDigest}, {"merge", Merge},
      {"predict", Predict},  {"tokenize", Tokenize}};
  if (argc > 1 && subcommands.contains(argv[1])) return subcommands.at(argv[1])(argc - 1, argv + 1);
  Flags flags;
  Command command(
      "worker", "Trains a coordinator's jobs on one device, one after the other.",
      "  worker --data-dir /srv/data\n"
      "  worker --coordinator hub.example.org:29520 --credentials keys --data-dir records\n"
      "  worker check              (whether this machine can train, and how fast)\n"
      "  worker describe job.json  (how a job would read the data here)\n"
      "  worker digest job.json    (what a policy lists, to let a job's code run)\n"
      "  worker launch job.json    (one rank under srun, mpirun or torchrun; see its --help)\n"
      "  worker predict RESULTS    (a trained model on new data)\n"
      "  worker tokenize FILE      (text to token files)\n"
      "  worker merge RESULTS      (an adapter into its pretrained model)");
  command.AddSetting("--coordinator", &flags.coordinator, "The coordinator's HOST:PORT")
      .AddSetting("--id", &flags.id, "A name that stays across restarts (default: HOST-N)")
      .AddSetting("--local-rank", &flags.local_rank, "Which GPU auto takes, modulo their number")
      .AddSetting("--state-dir", &flags.state_dir,
                  "The folder for private tensors, and the snapshot of a task")
      .AddSetting("--label", &flags.labels, "KEY=VALUE, for workers.labels; may be repeated")
      .AddSetting("--advertise", &flags.advertise,
                  "The address of this machine for mesh peers (default: loopback, or with "
                  "--open-mesh the one that faces the lighthouse)")
      .AddSetting(
          "--open-mesh", &flags.open_mesh,
          "Listen beyond loopback for a mesh's tensors, which anyone there can read or alter")
      .AddSetting("--grace", &flags.grace, "How long a task may go on after SIGTERM")
      .AddSetting("--exit-when-idle", &flags.exit_when_idle,
                  "Exit after this long without a job or a coordinator")
      .AddSetting("--quiet", &flags.quiet, "Log only errors");
  flags.site.AddTo(command);
  flags.scripts.AddTo(command);
  flags.training.AddTo(command);
  flags.ports.AddTo(command);
  flags.credentials.AddTo(command);
  command.AddLogFormat();
  return command.Run(argc, argv, [&] { return ExitCode(Serve(flags)); });
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) { regatta::FlushAndExit(regatta::Main(argc, argv)); }
