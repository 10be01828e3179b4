#include "absl/time/clock.h"
#include "engine/agent/watchdog.h"
#include "tests/support.h"
#include "worker/daemon/device.h"
#include "worker/daemon/gpu_meter.h"
#include "worker/daemon/precision.h"
#include "worker/native/training/duty_cycle.h"

namespace regatta {
namespace {

// What the stand-in driver shows while one of its settings has that value.
absl::StatusOr<std::vector<v1::Device>> FakeGpus(const char* setting = "FAKE_CUDA_ERROR",
                                                 const char* value = "0",
                                                 const Path& root = "/nowhere") {
  setenv(setting, value, /*replace=*/1);
  absl::StatusOr<std::vector<v1::Device>> gpus =
      ProbeGpus({FAKE_CUDA_DRIVER, FAKE_CUDA_DRIVER, root});
  unsetenv(setting);
  return gpus;
}

TEST(Devices, TheDriverGivesNameMemoryAndComputeCapability) {
  const std::vector<v1::Device> gpus = FakeGpus().value();
  ASSERT_EQ(gpus.size(), 4);
  EXPECT_EQ(gpus[0].name(), "Tesla T4");
  EXPECT_EQ(gpus[0].compute_capability(), "7.5");
  EXPECT_EQ(gpus[0].driver(), "580.65 (CUDA 13.0)");
  EXPECT_EQ(gpus[1].memory_bytes(), uint64_t{40} << 30);
  EXPECT_EQ(gpus[1].uuid(), "GPU-10111213-1415-1617-1819-1a1b1c1d1e1f");
  EXPECT_EQ(gpus[2].uuid(), "MIG-ff212223-2425-2627-2829-2a2b2c2d2e2f");
}

TEST(Devices, OnlyAMachineWithoutGpusHasNone) {
  const TempFolder root;
  const auto no_device = [&] { return FakeGpus("FAKE_CUDA_ERROR", "100", root.path()); };
  const auto no_library = [&] { return ProbeGpus({.cuda = "no-such.so", .root = root.path()}); };
  EXPECT_TRUE(no_device().value().empty() && no_library().value().empty());
  EXPECT_TRUE(
      FailsWith(ProbeGpus({root.Write("libcuda.so.1", "torn").c_str()}), "cannot be loaded"));

  root.Write("sys/bus/pci/devices/0000:17:00.0/vendor", "0x10de\n");
  root.Write("sys/bus/pci/devices/0000:17:00.0/class", "0x030200\n");
  EXPECT_TRUE(FailsWith(no_device(), "kernel module is not loaded"));
  // As with an empty CUDA_VISIBLE_DEVICES.
  root.Write("proc/driver/nvidia/version", "NVRM");
  EXPECT_TRUE(no_device().value().empty());
  root.Write("dev/nvidiactl", "");
  EXPECT_TRUE(FailsWith(no_library(), "cannot be loaded"));
}

TEST(Devices, AFaultyDriverIsNamedAndAutoDoesNotHideIt) {
  const std::vector<std::array<const char*, 3>> faults = {
      {"FAKE_CUDA_ERROR", "803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803). Its library and its"},
      {"FAKE_CUDA_ERROR", "802", "nvidia-fabricmanager"},
      {"FAKE_CUDA_ERROR", "34", "stubs"},
      {"FAKE_CUDA_ERROR", "999", "cuInit gave an error (999)"},
      {"FAKE_CUDA_VERSION", "12040", "550.54 (CUDA 12.4) is too old"}};
  for (const auto& [setting, value, message] : faults) {
    const Hardware hardware{ProbeCpu(), FakeGpus(setting, value), true};
    for (const char* wanted : {"auto", "cuda", "cuda:0"}) {
      EXPECT_TRUE(FailsWith(ChooseDevice(wanted, hardware, 0), message));
      EXPECT_TRUE(FailsWith(ChooseDevice(wanted, hardware, 0), "--device cpu"));
    }
    EXPECT_EQ(ChooseDevice("cpu", hardware, 0)->kind(), "cpu");
  }
}

v1::GpuUsage FirstReading(const v1::Device& device) {
  const GpuMeter meter(device, FAKE_CUDA_DRIVER);
  for (int i = 0; i < 6000 && !meter.Latest().has_memory_used_bytes(); ++i)
    absl::SleepFor(absl::Milliseconds(10));
  return meter.Latest();
}

TEST(Devices, UsageLeavesOutTheDriversReserveAndEachFigureStandsAlone) {
  const std::vector<v1::Device> gpus = FakeGpus().value();
  const v1::GpuUsage whole = FirstReading(gpus[0]);
  EXPECT_EQ(whole.memory_used_bytes(), uint64_t{4} << 30);
  EXPECT_EQ(whole.utilization(), 0.75);
  const v1::GpuUsage slice = FirstReading(gpus[2]);
  EXPECT_EQ(slice.memory_used_bytes(), uint64_t{4} << 30);
  EXPECT_FALSE(slice.has_utilization());
}

TEST(Devices, AutoTakesAGpuOnlyIfTheBuildCanUseIt) {
  Hardware hardware{ProbeCpu(), FakeGpus(), true};
  EXPECT_EQ(ChooseDevice("auto", hardware, 5)->index(), 1);
  EXPECT_EQ(ChooseDevice("cuda:0", hardware, 3)->name(), "Tesla T4");
  EXPECT_TRUE(
      FailsWith(ChooseDevice("auto", hardware, 3), "V100-SXM2-16GB, has compute capability 7.0"));
  EXPECT_TRUE(FailsWith(ChooseDevice("cuda:4", hardware, 0), "4 GPUs can be seen"));
  EXPECT_TRUE(FailsWith(ChooseDevice("gpu", hardware, 0), "is not auto"));
  hardware.cuda_build = false;
  EXPECT_TRUE(FailsWith(ChooseDevice("auto", hardware, 0), "--device cpu"));
  EXPECT_EQ(ChooseDevice("cpu", hardware, 0)->kind(), "cpu");
  EXPECT_TRUE(FailsWith(ChooseDevice("cuda", hardware, 0), "this build has no CUDA"));
}

TEST(Devices, EachDecidesItsOwnPrecision) {
  const std::vector<v1::Device> gpus = FakeGpus().value();
  EXPECT_EQ(ChoosePrecision("auto", gpus[0]).value(), "fp32");
  EXPECT_EQ(ChoosePrecision("auto", gpus[1]).value(), "bf16");
  EXPECT_EQ(ChoosePrecision("auto", ProbeCpu()).value(), "fp32");
  EXPECT_EQ(ChoosePrecision("fp16", gpus[0]).value(), "fp16");
  EXPECT_TRUE(FailsWith(ChoosePrecision("bf16", gpus[0]), "Tesla T4 has no bf16"));
}

// The second at which the watchdog first objects to a trainer that pulses until `silent_from` and
// makes progress until `stuck_from`; 0 if it never does.
int FirstObjection(int silent_from, int stuck_from, bool has_task = true) {
  Watchdog watchdog(At(0));
  for (int second = 1; second < 1000; ++second) {
    if (second <= silent_from) watchdog.OnPulse(std::min(second, stuck_from), At(second));
    if (watchdog.Check(has_task, {absl::Seconds(5), absl::Seconds(60)}, At(second))) return second;
  }
  return 0;
}

TEST(TrainerWatchdog, EndsOnlySilenceOrAStall) {
  EXPECT_EQ(FirstObjection(1000, 1000), 0);
  EXPECT_EQ(FirstObjection(100, 1000), 105);
  EXPECT_EQ(FirstObjection(1000, 100), 160);
  EXPECT_EQ(FirstObjection(1000, 100, /*has_task=*/false), 0);
  EXPECT_EQ(FirstObjection(0, 0), 60) << "a slow start is not a freeze";
}

TEST(TrainerWatchdog, DoesNotBlameTheTrainerForItsOwnPause) {
  Watchdog watchdog(At(0));
  watchdog.OnPulse(1, At(0));
  EXPECT_FALSE(watchdog.Check(true, {absl::Seconds(5), absl::Seconds(60)}, At(500)));
}

TEST(Duty, RestsThreeTimesAsLongAsItWorksAtAQuarter) {
  DutyCycle cycle(0.25, At(0));
  EXPECT_EQ(cycle.RestAfter(absl::Seconds(1), At(1)), absl::Seconds(3));
  EXPECT_EQ(cycle.RestAfter(absl::Seconds(1), At(6)), absl::Seconds(2)) << "lost time is made up";
  EXPECT_EQ(cycle.RestAfter(absl::Seconds(1), At(100)), absl::ZeroDuration());
  EXPECT_GT(cycle.RestAfter(absl::Seconds(1), At(101)), absl::Seconds(2.5)) << "but not saved up";
}

}  // namespace
}  // namespace regatta
