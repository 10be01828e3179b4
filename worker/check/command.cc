#include "worker/check/command.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/command_line.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/check/proof.h"
#include "worker/daemon/precision.h"
#include "worker/daemon/training_flags.h"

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
  std::cout << "A few steps of each model, and how far their losses and gradients are from "
            << (gpu ? "float32 on the CPU\nand from the plain path:\n\n" : "ATen's:\n\n");
  std::cout << absl::StrFormat("%-26s %-6s %s\n", "MODEL", "PATH",
                               gpu ? "FROM THE CPU       FROM PLAIN" : "FROM ATEN")
            << std::flush;
}

std::string Describe(bool present, const internal::Difference& difference) {
  return present ? absl::StrFormat("%.1e  %.1e", difference.loss(), difference.gradient()) : "";
}

void PrintTrial(const internal::Trial& trial, bool gpu) {
  // On a CPU, the plain path is the reference itself.
  const std::string first = gpu ? Describe(trial.has_from_reference(), trial.from_reference())
                                : Describe(trial.has_from_plain(), trial.from_plain());
  const std::string second = Describe(gpu && trial.has_from_plain(), trial.from_plain());
  if (first.empty() && second.empty()) return;
  std::cout << absl::StripTrailingAsciiWhitespace(
                   absl::StrFormat("%-26s %-6s %-18s %s", NameOf(trial),
                                   trial.tuned() ? "tuned" : "plain", first, second))
            << '\n'
            << std::flush;
}

void PrintSpeeds(const std::vector<internal::Trial>& timed, bool gpu) {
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
  std::vector<internal::Trial> timed;
  const absl::StatusOr<Judgement> judgement =
      CheckAfresh(config, {.on_trial = [&](const internal::Trial& trial) {
                    PrintTrial(trial, gpu);
                    if (trial.has_samples_per_second()) timed.push_back(trial);
                  }});
  PrintSpeeds(timed, gpu);
  if (!judgement.ok()) return ExitCode(judgement.status());
  if (!judgement->device.ok()) return ExitCode(judgement->device);
  const absl::Status nccl = gpu ? CheckNccl(config) : absl::OkStatus();
  const internal::TuningVerdict& verdict = judgement->verdict;
  if (gpu && !verdict.tuned_models().empty())
    std::cout << "The tuned path is used for " << absl::StrJoin(verdict.tuned_models(), ", ")
              << ".\n";
  if (gpu && judgement->tuned_path.ok() && !verdict.plain_reason().empty())
    std::cout << "The plain path is used where " << verdict.plain_reason() << '\n';
  if (nccl.ok() && judgement->tuned_path.ok()) std::cout << "This machine can train.\n";
  std::cout.flush();
  return std::max(ExitCode(judgement->tuned_path), ExitCode(nccl));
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
