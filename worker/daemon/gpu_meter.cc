#include "worker/daemon/gpu_meter.h"

#include <array>
#include <thread>

#include "absl/time/clock.h"
#include "common/base/sync.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kMeterPeriod = absl::Seconds(1);
constexpr absl::Duration kStale = absl::Seconds(15);

// The layout of nvmlMemory_v2_t. The first version of that struct counts the driver's reserve as
// used.
struct NvmlMemory {
  uint32_t version = sizeof(NvmlMemory) | 2U << 24;
  uint64_t total = 0;
  uint64_t reserved = 0;
  uint64_t free = 0;
  uint64_t used = 0;
};

// For a MIG slice, NVML reports the memory in use but no utilisation.
v1::GpuUsage AskUsage(const DriverLibrary& nvml, const std::string& uuid) {
  v1::GpuUsage usage;
  void* handle = nullptr;
  if (nvml.Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &handle) != 0) return usage;
  if (NvmlMemory memory; nvml.Call("nvmlDeviceGetMemoryInfo_v2", handle, &memory) == 0)
    usage.set_memory_used_bytes(memory.used);
  // The busy percentages of the processors and of the memory.
  std::array<uint32_t, 2> busy{};
  if (nvml.Call("nvmlDeviceGetUtilizationRates", handle, busy.data()) == 0)
    usage.set_utilization(busy[0] / 100.0);
  return usage;
}

}  // namespace

struct GpuMeter::Reading {
  Mutex mu;
  v1::GpuUsage usage ABSL_GUARDED_BY(mu);
  absl::Time time ABSL_GUARDED_BY(mu) = absl::InfinitePast();
};

GpuMeter::GpuMeter(const v1::Device& device, const char* library)
    : reading_(std::make_shared<Reading>()) {
  if (device.uuid().empty()) return;
  std::thread([library, uuid = device.uuid(), wanted = std::weak_ptr(reading_)] {
    const DriverLibrary nvml(library);
    if (nvml.Call("nvmlInit_v2") != 0) return;
    for (; const std::shared_ptr<Reading> reading = wanted.lock(); absl::SleepFor(kMeterPeriod)) {
      const v1::GpuUsage usage = AskUsage(nvml, uuid);
      const Lock lock(reading->mu);
      reading->usage = usage;
      reading->time = MonotonicNow();
    }
  }).detach();
}

v1::GpuUsage GpuMeter::Latest() const {
  const Lock lock(reading_->mu);
  return MonotonicNow() < reading_->time + kStale ? reading_->usage : v1::GpuUsage();
}

}  // namespace regatta
