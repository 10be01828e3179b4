#include "worker/native/check/command.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/command_line.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/daemon/precision.h"
#include "worker/daemon/training_flags.h"
#include "worker/native/check/proof.h"

namespace regatta {
namespace {

void PrintDevice(const internal::TrainerConfig& config) {
  const v1::Device& device = config.device();
  const bool gpu = device.kind() == "cuda";
  std::cout << absl::StrFormat(
      "Device     %s, %s, %s\nDriver     %s\nPrecision  %s, unless a job asks for another\n\n",
      device.name(), FormatBytes(device.memory_bytes()),
      gpu ? absl::StrCat("compute capability ", device.compute_capability(),
                         ", cuda:", device.index())
          : Counted(config.threads(), "thread"),
      gpu ? device.driver() : "none: this is the CPU", *ChoosePrecision("auto", device));
  std::cout
      << (gpu ? "HOW FAR A FEW STEPS ARE FROM        FLOAT32 ON THE CPU   THE PLAIN PATH\n"
                "                                    loss     gradients   loss     gradients\n"
              : "HOW FAR A FEW STEPS ARE FROM        ATEN\n"
                "                                    loss     gradients\n")
      << std::flush;
}

std::string Describe(bool present, const internal::Difference& difference) {
  if (!present) return absl::StrFormat("%21s", "");
  const auto percent = [](double share) { return absl::StrFormat("%.3f%%", 100 * share); };
  return absl::StrFormat("%-9s%-12s", percent(difference.loss()), percent(difference.gradient()));
}

// Prints the record's last trial.
void PrintTrial(const CheckRecord& record, bool gpu) {
  const internal::Trial& trial = record.trials.back();
  // A plain trial with dropout, or on a CPU, is only there to be compared with.
  if (!trial.has_from_reference() && !trial.has_from_plain()) return;
  std::cout << absl::StrFormat(
                   "%-27s%-9s%s%s%s\n", NameOf(trial), trial.tuned() ? "tuned" : "plain",
                   gpu ? Describe(trial.has_from_reference(), trial.from_reference()) : "",
                   Describe(trial.has_from_plain(), trial.from_plain()),
                   FaultIn(trial, record).empty() ? "ok" : "WRONG")
            << std::flush;
}

void PrintSpeeds(std::vector<internal::Trial> timed, bool gpu) {
  std::erase_if(timed,
                [](const internal::Trial& trial) { return !trial.has_samples_per_second(); });
  if (timed.empty()) return;
  std::cout << absl::StrFormat("\n%-52s %10s %10s\n", "SAMPLES PER SECOND", gpu ? "PLAIN" : "ATEN",
                               "TUNED");
  for (const internal::Trial& plain : timed) {
    if (plain.tuned()) continue;
    std::cout << absl::StrFormat("%-52s %10.1f", plain.timed(), plain.samples_per_second());
    for (const internal::Trial& tuned : timed) {
      if (tuned.tuned() && tuned.model() == plain.model())
        std::cout << absl::StrFormat(" %10.1f", tuned.samples_per_second());
    }
    std::cout << '\n';
  }
  std::cout << '\n' << std::flush;
}

absl::Status CheckNccl(const internal::TrainerConfig& config) {
  if (config.device().uuid().starts_with("MIG-")) {
    std::cout << "NCCL does not support MIG slices, so meshes use Gloo here.\n";
    return absl::OkStatus();
  }
  internal::CheckOrder order;
  *order.mutable_config() = config;
  order.set_nccl(true);
  ASSIGN_OR_RETURN(const CheckRecord record, RunChecker(order, {}));
  if (record.failure) {
    return absl::FailedPreconditionError(absl::StrCat(
        "NCCL failed: ", *record.failure,
        ". Only `ddp` and `fsdp` on several GPUs need it. Set NCCL_DEBUG=INFO and "
        "NCCL_DEBUG_FILE=nccl.log for its own account, and in a container enlarge /dev/shm."));
  }
  std::cout << "An NCCL group was started, used and aborted.\n";
  return absl::OkStatus();
}

int CheckDevice(const internal::TrainerConfig& config) {
  const bool gpu = config.device().kind() == "cuda";
  PrintDevice(config);
  CheckRecord seen;
  const absl::StatusOr<Judgement> judgement =
      CheckAfresh(config, {.on_trial = [&](const internal::Trial& trial) {
                    seen.trials.push_back(trial);
                    PrintTrial(seen, gpu);
                  }});
  PrintSpeeds(seen.trials, gpu);
  if (!judgement.ok()) return ExitCode(judgement.status());
  if (!judgement->device.ok()) return ExitCode(judgement->device);
  if (!judgement->lasting) return ExitCode(judgement->tuned_path);
  const absl::Status nccl = gpu ? CheckNccl(config) : absl::OkStatus();
  const internal::TuningVerdict& verdict = judgement->verdict;
  if (gpu && !verdict.tuned_models().empty())
    std::cout << "The tuned path is used for " << absl::StrJoin(verdict.tuned_models(), ", ")
              << ".\n";
  if (gpu && judgement->tuned_path.ok() && !verdict.plain_reason().empty())
    std::cout << "The plain path is used " << verdict.plain_reason() << '\n';
  if (nccl.ok() && judgement->tuned_path.ok()) std::cout << "This machine can train.\n";
  std::cout.flush();
  const int code = ExitCode(judgement->tuned_path);
  return std::max(code, ExitCode(nccl));
}

}  // namespace

int Check(int argc, char** argv) {
  TrainingFlags flags;
  Command command("worker check", "Says whether this machine can train, and how fast.",
                  "  worker check\n"
                  "  worker check --device cuda:1");
  command.AddSetting("--device", &flags.device, "auto, cpu, cuda or cuda:N")
      .AddSetting("--threads", &flags.threads, "Threads to compute with (default: every core)")
      .AddSetting("--cache-dir", &flags.cache_dir, "The folder in which a GPU's verdict is kept");
  return command.Run(argc, argv, [&] {
    const absl::StatusOr<internal::TrainerConfig> config = flags.Resolve(".", 0, UsableCores());
    return config.ok() ? CheckDevice(*config) : ExitCode(config.status());
  });
}

}  // namespace regatta
