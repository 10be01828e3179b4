#include "worker/daemon/device.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace regatta {
namespace {

// CUdevice_attribute's values for the compute capability.
constexpr int kMajorAttribute = 75;
constexpr int kMinorAttribute = 76;

// Calls a function of CUDA's driver API or of NVML, and gives whether it succeeded.
template <typename... Arguments>
bool CallDriver(void* driver, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return function != nullptr && function(arguments...) == 0;
}

// For a MIG slice it is the whole GPU's, as NCCL cannot join two slices of one.
std::string UuidOf(void* driver, int handle) {
  std::array<char, 16> bytes{};
  if (!CallDriver(driver, "cuDeviceGetUuid", bytes.data(), handle)) return "";
  std::string text = absl::BytesToHexString({bytes.data(), bytes.size()});
  for (const size_t dash : {20, 16, 12, 8}) text.insert(dash, "-");
  return "GPU-" + text;
}

}  // namespace

v1::Device ProbeCpu() {
  v1::Device cpu;
  cpu.set_kind("cpu");
  cpu.set_name("CPU");
  cpu.set_memory_bytes(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (!line.starts_with("model name")) continue;
    cpu.set_name(Printable(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)), 100));
    break;
  }
  return cpu;
}

std::vector<v1::Device> ProbeGpus(const char* driver) {
  // The driver starts threads, so it is never unloaded.
  void* library = dlopen(driver, RTLD_NOW);
  int count = 0;
  if (library == nullptr || !CallDriver(library, "cuInit", 0U) ||
      !CallDriver(library, "cuDeviceGetCount", &count)) {
    return {};
  }
  std::vector<v1::Device> gpus;
  for (int index = 0; index < count; ++index) {
    int handle = 0;
    int major = 0;
    int minor = 0;
    size_t memory = 0;
    std::array<char, 256> name{};
    if (!CallDriver(library, "cuDeviceGet", &handle, index) ||
        !CallDriver(library, "cuDeviceGetName", name.data(), int{name.size() - 1}, handle) ||
        !CallDriver(library, "cuDeviceTotalMem_v2", &memory, handle) ||
        !CallDriver(library, "cuDeviceGetAttribute", &major, kMajorAttribute, handle) ||
        !CallDriver(library, "cuDeviceGetAttribute", &minor, kMinorAttribute, handle)) {
      break;
    }
    v1::Device& gpu = gpus.emplace_back();
    gpu.set_kind("cuda");
    gpu.set_name(Printable(name.data()));
    gpu.set_memory_bytes(memory);
    gpu.set_compute_capability(absl::StrCat(major, ".", minor));
    gpu.set_index(index);
    gpu.set_uuid(UuidOf(library, handle));
  }
  return gpus;
}

std::optional<GpuUsage> ProbeUsage(const v1::Device& device, const char* library) {
  void* nvml = device.uuid().empty() ? nullptr : dlopen(library, RTLD_NOW);
  void* handle = nullptr;
  // Total, free and used bytes; the busy percentages of the processors and of the memory.
  std::array<uint64_t, 3> memory{};
  std::array<uint32_t, 2> busy{};
  if (nvml == nullptr || !CallDriver(nvml, "nvmlInit_v2") ||
      !CallDriver(nvml, "nvmlDeviceGetHandleByUUID", device.uuid().c_str(), &handle) ||
      !CallDriver(nvml, "nvmlDeviceGetMemoryInfo", handle, memory.data()) ||
      !CallDriver(nvml, "nvmlDeviceGetUtilizationRates", handle, busy.data())) {
    return std::nullopt;
  }
  return GpuUsage{memory[2], busy[0] / 100.0};
}

absl::StatusOr<v1::Device> ChooseDevice(const std::string& wanted, const Hardware& hardware,
                                        uint32_t local_rank) {
  const std::vector<v1::Device>& gpus = hardware.gpus;
  if (wanted == "cpu" || (wanted == "auto" && (gpus.empty() || !hardware.cuda_build))) {
    return hardware.cpu;
  }
  size_t index = gpus.empty() ? 0 : local_rank % gpus.size();
  if (wanted != "auto" && wanted != "cuda" &&
      !(wanted.starts_with("cuda:") && absl::SimpleAtoi(wanted.substr(5), &index))) {
    return absl::InvalidArgumentError(
        absl::StrCat("--device: ", Quoted(wanted), " is not auto, cpu, cuda or cuda:N."));
  }
  if (!hardware.cuda_build) {
    return absl::InvalidArgumentError("--device: this build has no CUDA. Use --device cpu.");
  }
  if (index >= gpus.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("--device: there is no cuda:", index, ", as ", Counted(gpus.size(), "GPU"),
                     " can be seen. Check nvidia-smi and CUDA_VISIBLE_DEVICES."));
  }
  return gpus[index];
}

}  // namespace regatta
