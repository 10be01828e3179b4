#include "tests/support.h"
#include "worker/daemon/device.h"
#include "worker/daemon/watchdog.h"
#include "worker/training/duty_cycle.h"
#include "worker/training/precision.h"

namespace regatta {
namespace {

TEST(Devices, TheDriverGivesNameMemoryAndComputeCapability) {
  const std::vector<v1::Device> gpus = ProbeGpus(FAKE_CUDA_DRIVER);
  ASSERT_EQ(gpus.size(), 2);
  EXPECT_EQ(gpus[0].name(), "Tesla T4");
  EXPECT_EQ(gpus[0].compute_capability(), "7.5");
  EXPECT_EQ(gpus[1].memory_bytes(), uint64_t{40} << 30);
  EXPECT_TRUE(ProbeGpus("no-such-driver.so").empty());
}

TEST(Devices, UsageIsLookedUpByTheGpusUuid) {
  const std::vector<v1::Device> gpus = ProbeGpus(FAKE_CUDA_DRIVER);
  const GpuUsage usage = ProbeUsage(gpus[1], FAKE_CUDA_DRIVER).value_or(GpuUsage());
  EXPECT_EQ(usage.memory_bytes, uint64_t{10} << 30);
  EXPECT_EQ(usage.utilization, 0.75);
  EXPECT_FALSE(ProbeUsage(gpus[0], FAKE_CUDA_DRIVER));
  EXPECT_FALSE(ProbeUsage(ProbeCpu(), FAKE_CUDA_DRIVER));
}

TEST(Devices, AutoTakesAGpuOnlyIfTheBuildCanUseIt) {
  Hardware hardware{ProbeCpu(), ProbeGpus(FAKE_CUDA_DRIVER), true};
  EXPECT_EQ(ChooseDevice("auto", hardware, 3)->index(), 1);
  EXPECT_EQ(ChooseDevice("cuda:0", hardware, 3)->name(), "Tesla T4");
  EXPECT_TRUE(FailsWith(ChooseDevice("cuda:2", hardware, 0), "2 GPUs can be seen"));
  EXPECT_TRUE(FailsWith(ChooseDevice("gpu", hardware, 0), "is not auto"));
  hardware.cuda_build = false;
  EXPECT_EQ(ChooseDevice("auto", hardware, 0)->kind(), "cpu");
  EXPECT_TRUE(FailsWith(ChooseDevice("cuda", hardware, 0), "this build has no CUDA"));
}

TEST(Devices, EachDecidesItsOwnPrecision) {
  const std::vector<v1::Device> gpus = ProbeGpus(FAKE_CUDA_DRIVER);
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
