#include "worker/launch/command.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/job_file.h"
#include "common/job/resolve.h"
#include "common/job/traits.h"
#include "common/results/given_weights.h"
#include "common/results/results_folder.h"
#include "worker/daemon/trainer_child.h"
#include "worker/daemon/training_flags.h"
#include "worker/launch/checkpoint_folder.h"
#include "worker/launch/launched_rank.h"
#include "worker/launch/place.h"
#include "worker/launch/secret.h"
#include "worker/native/check/proof.h"

namespace regatta {
namespace {

using Order = internal::LaunchOrder;

struct Flags {
  std::string job_file;
  std::vector<std::string> overrides;
  std::string data_dir;
  std::string out;
  std::vector<std::string> backends;
  PlaceOverrides place;
  std::string advertise;
  bool open_mesh = false;
  std::string secret_file;
  bool insecure = false;
  bool overwrite = false;
  absl::Duration max_time = absl::InfiniteDuration();
  std::string profile;
  std::optional<uint32_t> local_rank;
  std::optional<uint32_t> caller;
  bool no_job_file = false;
  std::string script_digest;
  bool accept_edits = false;
  TrainingFlags training;
};

Environment OwnEnvironment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.insert(
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  }
  return variables;
}

absl::Status ChooseBackends(const Flags& flags, Order& order) {
  PlaceOverrides overrides = flags.place;
  std::vector<std::string> known = LauncherNames();
  known.insert(known.end(), {"gloo", "nccl"});
  order.set_collectives("auto");
  for (const std::string& backend : flags.backends) {
    if (std::ranges::count(known, backend) == 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "--backend: ", Quoted(backend), " is not known. ", SuggestChoice(backend, known)));
    }
    (backend == "gloo" || backend == "nccl" ? *order.mutable_collectives() : overrides.launcher) =
        backend;
  }
  ASSIGN_OR_RETURN(*order.mutable_place(), FindPlace(OwnEnvironment(), overrides));
  return absl::OkStatus();
}

// Replaces this process by `coordinator run`. A script that runs alone trains all the shards of a
// hub job, under a coordinator of its own.
absl::Status BecomeLocalCluster(const Flags& flags) {
  const Path program = ProgramFolder() / "coordinator";
  const std::string caller = absl::StrCat("--caller=", flags.caller.value_or(0));
  const sigset_t signals = LaunchSignals();
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  const char* data_dir = flags.no_job_file ? "--data-dir=." : nullptr;
  execl(program.c_str(), program.c_str(), "run", caller.c_str(), flags.job_file.c_str(), data_dir,
        nullptr);
  return FileError(errno, "start", program);
}

absl::StatusOr<v1::JobSpec> LoadJob(const Flags& flags, const internal::LaunchPlace& place) {
  const uint32_t ranks = place.size();
  // Under a launcher, a script needs no job file, and its local steps need no "transport". A shell
  // that `srun` has started is no launch, though it has the variables of one with a single rank.
  const auto in_mesh = [&](v1::JobSpec& job) {
    v1::Strategy& strategy = *job.mutable_strategy();
    if (!flags.caller || place.launcher() == "none" || (ranks == 1 && place.launcher() == "slurm"))
      return absl::OkStatus();
    if (flags.no_job_file) {
      const uint32_t epochs = strategy.single().epochs();
      strategy.mutable_ddp()->set_epochs(epochs);
      job.clear_timeouts();
    }
    if (strategy.has_local_sgd() && !strategy.local_sgd().has_transport())
      strategy.mutable_local_sgd()->set_transport("mesh");
    if (strategy.has_diloco() && !strategy.diloco().has_transport())
      strategy.mutable_diloco()->set_transport("mesh");
    return absl::OkStatus();
  };
  // The ranks take the place of the job's `workers`, so that section is cleared and not checked. A
  // strategy that needs a coordinator keeps the section, and is refused below.
  uint32_t sites = 1;
  const auto adjust = [&](v1::JobSpec& job) {
    const v1::Workers& workers = job.workers();
    sites = std::max<int64_t>({1, workers.count(), workers.ids_size(), workers.devices_size()});
    if (!job.strategy().has_fedavg() && !job.strategy().has_personalized()) job.clear_workers();
    return in_mesh(job);
  };
  ASSIGN_OR_RETURN(v1::JobSpec job, LoadJobFile(flags.job_file, flags.overrides, adjust));
  if (job.model().has_flower() || (job.model().has_huggingface() && !flags.caller)) {
    return absl::InvalidArgumentError(
        "model: start this job with `regatta run`. A launcher takes model.huggingface as "
        "`REGATTA_JOB=job.json torchrun -m regatta.recipes.huggingface`.");
  }
  if (IsScript(job) != flags.caller.has_value()) {
    return absl::InvalidArgumentError(
        IsScript(job) ? "model.script: give the script itself to the launcher, as in "
                        "`REGATTA_JOB=job.json torchrun train.py`."
                      : "model: a script needs a job with model.script. Train any other model with "
                        "`regatta run` or `worker launch`.");
  }
  const Plan plan(job);
  if (flags.caller && ranks == 1 && !plan.mesh) return BecomeLocalCluster(flags);
  if (!plan.mesh && !plan.alone) {
    return absl::InvalidArgumentError(
        "launch runs single, ddp, fsdp, and local_sgd or diloco on a mesh. This job needs a "
        "coordinator: use `coordinator run`.");
  }
  if (IsLocal(job) && sites > 1 && sites != ranks) {
    return absl::InvalidArgumentError(
        absl::StrCat("workers.count: the job has local data at ", sites,
                     " sites, and each takes a rank, but the launch has ", ranks, ". Start ", sites,
                     ", or change the job."));
  }
  job.clear_workers();
  job.mutable_workers()->set_count(ranks);
  job.mutable_workers()->set_min(ranks);
  RETURN_IF_ERROR(Prefixed(absl::StrCat("with ", Counted(ranks, "rank")), ResolveJob(job)));
  return job;
}

// Tells the user if a new launch passes over the checkpoint of a job with the same name, since the
// user may have meant to go on from it.
void NotePassedOver(const Order& order) {
  const Path namesake = Path(order.out()).parent_path() / Slug(order.job().name());
  const std::vector<LaunchRecord> stored = ReadLaunchRecords(namesake / kCheckpointsFolder);
  if (Exists(order.out()) || stored.empty()) return;
  std::string why = OrderDifference(stored[0], order);
  if (why.empty()) why = "it is past this job's end";
  std::cerr << absl::StrCat("note: starting afresh in ", order.out(), ". The checkpoint in ",
                            namesake.string(), " is another job's (", why, ").\n");
}

absl::StatusOr<Order> MakeOrder(const Flags& flags) {
  Order order;
  RETURN_IF_ERROR(ChooseBackends(flags, order));
  if (flags.local_rank) order.mutable_place()->set_local_rank(*flags.local_rank);
  const internal::LaunchPlace& place = order.place();
  ASSIGN_OR_RETURN(*order.mutable_job(), LoadJob(flags, place));
  const Path beside = std::filesystem::absolute(flags.job_file).parent_path();
  // A launcher that binds ranks to cores has shared them out already.
  const uint32_t share = std::thread::hardware_concurrency() /
                         (place.local_size() > 0 ? place.local_size() : place.size());
  const std::string data_dir = flags.data_dir.empty() ? beside.string() : flags.data_dir;
  const uint32_t threads = std::clamp(share, 1U, UsableCores());
  // A script's PyTorch finds its own device.
  ASSIGN_OR_RETURN(*order.mutable_config(),
                   flags.caller ? flags.training.Check(data_dir, threads)
                                : flags.training.Resolve(data_dir, place.local_rank(), threads));
  if (!flags.caller && order.collectives() == "nccl" && order.config().device().kind() != "cuda") {
    return absl::InvalidArgumentError(
        "--backend: nccl needs a GPU, and this rank has none. Use gloo.");
  }
  order.set_open_mesh(flags.open_mesh || flags.insecure);
  if (!flags.advertise.empty() && !order.open_mesh()) {
    return absl::InvalidArgumentError("--advertise is for several machines. Add --open-mesh.");
  }
  order.mutable_config()->set_advertise(flags.advertise);
  order.set_profile(flags.profile);
  const absl::Duration max_time =
      order.job().has_time_limit() ? std::min(flags.max_time, FromProto(order.job().time_limit()))
                                   : flags.max_time;
  if (max_time != absl::InfiniteDuration()) *order.mutable_max_time() = ToProto(max_time);
  if (order.job().model().has_init_from()) {
    ASSIGN_OR_RETURN(*order.mutable_init_from(), FindGivenWeights(order.job(), beside));
  } else if (!UploadOf(order.job()).empty()) {
    order.set_init_from(beside / UploadOf(order.job()));
  }
  order.set_overwrite(flags.overwrite);
  order.set_script_digest(flags.script_digest);
  order.set_accept_edits(flags.accept_edits);
  for (const Path& input : InputsOf(order.job(), flags.job_file, order.config().data_dir()))
    order.add_inputs(input);
  const Claimant claimant = ClaimantOf(order);
  if (flags.out.empty() && flags.accept_edits) {
    if (const std::vector<Path> folders = ResultsFolder::ContinuedBy(claimant);
        folders.size() > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("REGATTA_ACCEPT_EDITS: the script could go on from ", folders[0].string(),
                       " or from ", folders[1].string(), ". Name the folder in REGATTA_OUT."));
    }
  }
  order.set_out(flags.out.empty() ? ResultsFolder::Default(claimant, /*unfinished=*/false).string()
                                  : flags.out);
  if (const absl::Status owned = CheckpointFolder::CheckOwner(order); !owned.ok()) {
    const char* as_variables = " A script takes these as REGATTA_OUT and REGATTA_OVERWRITE=1.";
    return absl::Status(owned.code(),
                        absl::StrCat(owned.message(), flags.caller ? as_variables : ""));
  }
  if (flags.out.empty() && place.rank() == 0) NotePassedOver(order);
  if (!flags.secret_file.empty()) {
    RETURN_IF_ERROR(Prefixed("--secret-file", ReadLaunchSecret(flags.secret_file).status()));
    order.set_secret_file(flags.secret_file);
  } else if (!flags.insecure) {
    order.set_secret_file(Path(order.out()) / kSecretFile);
  }
  return order;
}

// The launcher watches and signals this very process, so the trainer takes its place.
absl::Status Start(const Flags& flags, void (*host_script)(const Order&, int)) {
  const sigset_t signals = LaunchSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  ASSIGN_OR_RETURN(Order order, MakeOrder(flags));
  if (flags.caller) host_script(order, static_cast<int>(*flags.caller));
  const absl::StatusOr<v1::Device> proven = ProveDevice(order.config(), [&] {
    sigset_t pending;
    sigpending(&pending);
    sigandset(&pending, &pending, &signals);
    return sigisemptyset(&pending) == 0;
  });
  // If a signal cancelled the check, the trainer receives that pending signal and ends with the
  // right code.
  if (!absl::IsCancelled(proven.status())) {
    ASSIGN_OR_RETURN(*order.mutable_config()->mutable_device(), proven);
  }
  return BecomeTrainer("launch", order.config(), order, FromProto(order.job().timeouts().stall()));
}

}  // namespace

int Launch(int argc, char** argv, void (*host_script)(const Order&, int socket)) {
  Flags flags;
  Command command(
      "worker launch",
      "Trains as one rank of a job, with no coordinator. It goes on from its checkpoint.",
      "  torchrun --nproc-per-node 4 --no-python worker launch job.json\n"
      "  mpirun -n 4 worker launch job.json --out runs/gpt2\n"
      "  srun worker launch job.json --open-mesh --max-time 3h50m");
  command.Add("job", &flags.job_file, "The job file")
      .Add("--set", &flags.overrides, "FIELD=VALUE, to change the job; may be repeated")
      .AddSetting("--data-dir", &flags.data_dir,
                  "Where data paths start (default: the job file's folder)")
      .AddSetting("--out", &flags.out,
                  "The folder for checkpoints and results (default: runs/NAME)")
      .AddSetting("--backend", &flags.backends,
                  "Whose variables to read: torchrun, slurm, mpi, openmpi, mpich, mvapich or none. "
                  "Or how to exchange tensors: gloo or nccl. May be repeated")
      .AddSetting("--master-addr", &flags.place.master_host, "The host of rank 0")
      .AddSetting("--master-port", &flags.place.master_port,
                  "The port on which the ranks meet there")
      .AddSetting("--advertise", &flags.advertise,
                  "The address of this machine for the other ranks")
      .AddSetting("--open-mesh", &flags.open_mesh,
                  "Allow ranks on several machines, whose tensors anyone there can read or alter")
      .AddSetting("--secret-file", &flags.secret_file,
                  "A file of mode 0600 that is the same for all ranks, where they share no --out")
      .AddSetting("--insecure", &flags.insecure, "Admit any rank, from any machine, with no secret")
      .AddSetting("--overwrite", &flags.overwrite,
                  "Replace another job's results and checkpoints in --out")
      .AddSetting("--accept-edits", &flags.accept_edits,
                  "Go on from the checkpoint although the script has changed")
      .AddSetting("--max-time", &flags.max_time, "Checkpoint and exit with 75 after this long")
      .AddSetting("--profile", &flags.profile,
                  "A folder for each rank's step times and peak memory")
      .Add("--local-rank,--local_rank", &flags.local_rank,
           "Which GPU auto takes (default: the launcher's)")
      .Add("--caller", &flags.caller,
           "For the Python package: the socket of the process that trains")
      .Add("--script-digest", &flags.script_digest,
           "For the Python package: of the script and its arguments")
      .Add("--no-job-file", &flags.no_job_file,
           "For the Python package: regatta.init has made the job");
  flags.training.AddTo(command);
  return command.Run(argc, argv, [&] { return ExitCode(Start(flags, host_script)); });
}

}  // namespace regatta
