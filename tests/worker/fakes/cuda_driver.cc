// Stands in for libcuda.so.1 and libnvidia-ml.so.1 on a machine with a T4, an A100, a MIG slice of
// another one, and a V100. FAKE_CUDA_ERROR is what cuInit gives, and FAKE_CUDA_VERSION the
// driver's.
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Card {
  const char* name;
  size_t gibibytes;
  int major;
  int minor;
};
constexpr std::array<Card, 4> kCards = {{{"Tesla T4", 16, 7, 5},
                                         {"NVIDIA A100-SXM4-40GB", 40, 8, 0},
                                         {"NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5, 8, 0},
                                         {"Tesla V100-SXM2-16GB", 16, 7, 0}}};
constexpr int kFirstHandle = 100;
constexpr int kSlice = kFirstHandle + 2;

int Setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text == nullptr ? usual : static_cast<int>(std::strtol(text, nullptr, 10));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names.
extern "C" {

int cuInit(unsigned flags) { return flags == 0 ? Setting("FAKE_CUDA_ERROR", 0) : 1; }

int cuGetErrorName(int code, const char** name) {
  *name = code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : nullptr;
  return *name == nullptr ? 1 : 0;
}

int cuDriverGetVersion(int* version) {
  *version = Setting("FAKE_CUDA_VERSION", 13000);
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = kCards.size();
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = kFirstHandle + ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int length, int device) {
  std::snprintf(name, length, "%s", kCards[device - kFirstHandle].name);
  return 0;
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = kCards[device - kFirstHandle].gibibytes << 30;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const Card& card = kCards[device - kFirstHandle];
  *value = attribute == 75 ? card.major : card.minor;
  return attribute == 75 || attribute == 76 ? 0 : 1;
}

int cuDeviceGetUuid(unsigned char* uuid, int device) {
  for (int i = 0; i < 16; ++i) uuid[i] = 16 * (device - kFirstHandle) + i;
  return 0;
}

int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  cuDeviceGetUuid(uuid, device);
  if (device == kSlice) uuid[0] = 0xff;
  return 0;
}

int nvmlInit_v2() { return 0; }

int nvmlSystemGetDriverVersion(char* version, unsigned length) {
  std::snprintf(version, length, Setting("FAKE_CUDA_VERSION", 13000) < 13000 ? "550.54" : "580.65");
  return 0;
}

// The handle is the kind of device.
int nvmlDeviceGetHandleByUUID(const char* uuid, const char** device) {
  *device = std::strcmp(uuid, "MIG-ff212223-2425-2627-2829-2a2b2c2d2e2f") == 0   ? "slice"
            : std::strcmp(uuid, "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f") == 0 ? "whole"
                                                                                 : nullptr;
  return *device == nullptr ? 6 : 0;
}

struct Memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(const char* /*device*/, Memory* memory) {
  if (memory->version != 0x02000028) return 25;
  *memory = {memory->version, 16ULL << 30, 1ULL << 30, 11ULL << 30, 4ULL << 30};
  return 0;
}

struct Utilization {
  unsigned gpu, memory;
};

int nvmlDeviceGetUtilizationRates(const char* device, Utilization* rates) {
  if (std::strcmp(device, "slice") == 0) return 3;
  *rates = {75, 20};
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
