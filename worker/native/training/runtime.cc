#include "worker/native/training/runtime.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <fstream>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/heap.h"
#include "worker/native/training/gpu.h"
#include "worker/native/training/host_allocator.h"

namespace regatta {
namespace {

constexpr std::string_view kOutOfMemory = "it ran out of memory.";

}  // namespace

absl::Status OutOfMemory(std::string_view detail) {
  return absl::InternalError(
      absl::StrCat(kOutOfMemory,
                   " Lower micro_batch_size, set model.activation_checkpointing, or shard the "
                   "state with the fsdp strategy. (",
                   detail, ")"));
}

void PrepareRuntime(int threads) {
  PoolHostTensors();
  TuneHeapForTraining();
  at::set_num_threads(threads);
  at::globalContext().setDeterministicCuDNN(true);
  // So that fp32 means fp32 on a GPU too, even where a variable asks for TF32.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(false);
}

absl::Status Catching(const std::function<absl::Status()>& work) {
  try {
    return work();
  } catch (const c10::OutOfMemoryError& error) {
    return OutOfMemory(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    // The CPU's allocator has no exception of its own, nor has CUDA when it sets a process up.
    const std::string_view text = error.what_without_backtrace();
    const bool memory = absl::StrContains(text, "can't allocate memory") ||
                        absl::StrContains(text, "CUDA error: out of memory") ||
                        absl::StrContains(text, "_ALLOC_FAILED");
    return memory ? OutOfMemory(text) : absl::InternalError(text);
  } catch (const std::bad_alloc& error) {
    return OutOfMemory(error.what());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

bool IsOutOfMemory(const absl::Status& caught) {
  return caught.message().starts_with(kOutOfMemory);
}

uint64_t PeakMemory(const v1::Device& device) {
  if (device.kind() == "cuda") return BuildsGpu().PeakMemory(device.index());
  // Unlike getrusage's figure, this one starts afresh with each program.
  std::ifstream facts("/proc/self/status");
  uint64_t kibibytes = 0;
  for (std::string name; facts >> name;
       facts.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (name == "VmHWM:") facts >> kibibytes;
  }
  return kibibytes << 10;
}

}  // namespace regatta
