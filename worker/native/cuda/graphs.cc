#include "worker/native/cuda/graphs.h"

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <array>
#include <deque>

namespace regatta {
namespace {

constexpr size_t kReplaysAhead = 4;

// The default stream cannot be captured, and one from LibTorch's pool may be a process group's too.
c10::cuda::CUDAStream CaptureStream() {
  static const c10::cuda::CUDAStream kStream = [] {
    cudaStream_t stream = nullptr;
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return c10::cuda::getStreamFromExternal(stream, c10::cuda::current_device());
  }();
  return kStream;
}

int64_t ReservedBytes() {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device())
      .reserved_bytes[0]
      .current;
}

// A recording as a series of CUDA graphs, each of which may be followed by an action on the host.
class Graphs final : public Recording {
 public:
  void Capture(const std::function<void(const Interlude&)>& work) {
    // The graphs have a memory pool of their own, so memory that earlier steps left cached would
    // lie idle.
    c10::cuda::device_synchronize();
    c10::cuda::CUDACachingAllocator::emptyCache();
    const int64_t before = ReservedBytes();
    const c10::cuda::CUDAStreamGuard aside(CaptureStream());
    const c10::MempoolId_t pool = at::cuda::graph_pool_handle();
    const auto begin = [&] {
      // The capture is local to this thread, because other threads, such as NCCL's, go on using
      // CUDA.
      parts_.emplace_back().graph.capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    };
    begin();
    try {
      work([&](Action action) {
        parts_.back().graph.capture_end();
        parts_.back().after = std::move(action);
        begin();
      });
    } catch (const c10::OutOfMemoryError&) {
      parts_.back().graph.capture_end();
      throw;
    }
    parts_.back().graph.capture_end();
    pool_bytes_ = ReservedBytes() - before;
  }

  void Replay() override {
    at::cuda::CUDAEvent& oldest = ends_[replays_++ % ends_.size()];
    if (!oldest.query()) oldest.synchronize();
    for (Part& part : parts_) {
      part.graph.replay();
      if (part.after) part.after();
    }
    oldest.record();
  }

  bool LeavesRoom() const override {
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    // An evaluation is in float32, whose activations are twice the size.
    return std::cmp_greater(free, 2 * pool_bytes_);
  }

 private:
  struct Part {
    at::cuda::CUDAGraph graph;
    Action after;
  };

  std::deque<Part> parts_;
  int64_t pool_bytes_ = 0;
  std::array<at::cuda::CUDAEvent, kReplaysAhead> ends_;
  size_t replays_ = 0;
};

}  // namespace

std::unique_ptr<Recording> RecordGraphs(
    const std::function<void(const Recording::Interlude&)>& work) {
  auto graphs = std::make_unique<Graphs>();
  try {
    graphs->Capture(work);
  } catch (const c10::OutOfMemoryError&) {
    // During a capture the allocator cannot give back its cache, so a pass that usually just fits
    // may run out of memory.
    return nullptr;
  } catch (const c10::Error& error) {
    TORCH_CHECK(false,
                "a step could not be recorded as a CUDA graph. Start the worker with --plain. (",
                error.what_without_backtrace(), ")");
  }
  return graphs;
}

}  // namespace regatta
