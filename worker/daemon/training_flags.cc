#include "worker/daemon/training_flags.h"

#include "absl/strings/str_cat.h"
#include "common/base/log.h"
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

absl::StatusOr<internal::TrainerConfig> TrainingFlags::Resolve(const std::string& data_dir,
                                                               uint32_t local_rank,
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
  const Hardware hardware{.cpu = ProbeCpu(),
                          .gpus = device == "cpu" ? std::vector<v1::Device>() : ProbeGpus(),
                          .cuda_build = BuildHasCuda()};
  ASSIGN_OR_RETURN(*config.mutable_device(), ChooseDevice(device, hardware, local_rank));
  if (!hardware.gpus.ok()) {
    // What follows the cause is a remedy for a build that could use the GPU.
    const std::string_view fault = hardware.gpus.status().message();
    LogWarning("this build has no CUDA, so it trains on the CPU. A CUDA build would find that ",
               fault.substr(0, fault.find(". ")), ". --device cpu silences this.");
  } else if (!hardware.gpus->empty() && !hardware.cuda_build) {
    LogWarning("this build has no CUDA, so it trains on the CPU and not on ",
               hardware.gpus->front().name(), ". Use `./dev build --cuda`.");
  }
  if (plain && config.device().kind() == "cuda")
    config.mutable_device()->set_plain_reason("it was started with --plain.");
  config.set_duty_cycle(duty_cycle);
  config.set_data_dir(data_dir);
  config.set_cache_dir(cache_dir);
  config.set_data_mirror(data_mirror);
  return config;
}

}  // namespace regatta
