#include "worker/daemon/training_flags.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "worker/daemon/device.h"

namespace regatta {
namespace {

constexpr uint32_t kMaxThreads = 1024;

}  // namespace

void TrainingFlags::AddTo(Command& command) {
  command.AddSetting("--device", &device, "auto, cpu, cuda or cuda:N")
      .AddSetting("--threads", &threads,
                  "Threads to train with (default: every core, shared by a launch's ranks)")
      .AddSetting("--cache-dir", &cache_dir, "The folder for builtin data, and GPUs' verdicts")
      .AddSetting("--data-mirror", &data_mirror, "Get builtin data from URL/NAME/FILE.gz")
      .AddSetting("--duty-cycle", &duty_cycle, "The share of the time to compute for")
      .AddSetting("--plain", &plain, "On a GPU, use neither graphs nor our fused kernels");
}

absl::StatusOr<internal::TrainerConfig> TrainingFlags::Check(const std::string& data_dir,
                                                             uint32_t usual_threads) const {
  if (!(duty_cycle >= 0.001 && duty_cycle <= 1)) {  // NOLINT: this form refuses NaN.
    return absl::InvalidArgumentError("--duty-cycle must be from 0.001 to 1.");
  }
  internal::TrainerConfig config;
  config.set_threads(threads.value_or(usual_threads));
  if (config.threads() == 0 || config.threads() > kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrCat("--threads must be from 1 to ", kMaxThreads, "."));
  }
  if (std::error_code missing;
      !data_dir.empty() && !std::filesystem::is_directory(data_dir, missing)) {
    return absl::InvalidArgumentError("--data-dir: there is no folder " + data_dir + ".");
  }
  config.set_duty_cycle(duty_cycle);
  config.set_data_dir(data_dir);
  config.set_cache_dir(cache_dir);
  config.set_data_mirror(data_mirror);
  return config;
}

absl::StatusOr<v1::Device> TrainingFlags::FindDevice(uint32_t local_rank) const {
  // The wheel's commands set this variable if the PyTorch that the trainer needs is not installed.
  if (const char* why = std::getenv("REGATTA_NO_BUILTIN"); why != nullptr && *why != '\0')
    return absl::FailedPreconditionError(why);
  const Hardware hardware{.cpu = ProbeCpu(),
                          .gpus = device == "cpu" ? std::vector<v1::Device>() : ProbeGpus(),
                          .cuda_build = BuildHasCuda()};
  ASSIGN_OR_RETURN(v1::Device found, ChooseDevice(device, hardware, local_rank));
  if (plain && found.kind() == "cuda") found.set_plain_reason("it was started with --plain.");
  return found;
}

absl::StatusOr<internal::TrainerConfig> TrainingFlags::Resolve(const std::string& data_dir,
                                                               uint32_t local_rank,
                                                               uint32_t usual_threads) const {
  ASSIGN_OR_RETURN(internal::TrainerConfig config, Check(data_dir, usual_threads));
  ASSIGN_OR_RETURN(*config.mutable_device(), FindDevice(local_rank));
  return config;
}

}  // namespace regatta
