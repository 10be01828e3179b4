// Stands in for libcuda.so.1 and libnvidia-ml.so.1 on a machine with a T4 and an A100.
#include <cstddef>
#include <cstdio>
#include <cstring>

// NOLINTBEGIN(readability-identifier-naming): the driver's names.
extern "C" {

int cuInit(unsigned flags) { return flags == 0 ? 0 : 1; }

int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = 100 + ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int length, int device) {
  std::snprintf(name, length, "%s", device == 100 ? "Tesla T4" : "NVIDIA A100-SXM4-40GB");
  return 0;
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = size_t{device == 100 ? 16U : 40U} << 30;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75) *value = device == 100 ? 7 : 8;
  if (attribute == 76) *value = device == 100 ? 5 : 0;
  return attribute == 75 || attribute == 76 ? 0 : 1;
}

int cuDeviceGetUuid(unsigned char* uuid, int device) {
  for (int i = 0; i < 16; ++i) uuid[i] = 16 * (device - 100) + i;
  return 0;
}

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, const char** device) {
  *device = "the A100";
  return std::strcmp(uuid, "GPU-10111213-1415-1617-1819-1a1b1c1d1e1f") == 0 ? 0 : 6;
}

struct Memory {
  unsigned long long total, free, used;
};

int nvmlDeviceGetMemoryInfo(void* /*device*/, Memory* memory) {
  *memory = {40ULL << 30, 30ULL << 30, 10ULL << 30};
  return 0;
}

struct Utilization {
  unsigned gpu, memory;
};

int nvmlDeviceGetUtilizationRates(void* /*device*/, Utilization* rates) {
  *rates = {75, 20};
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
