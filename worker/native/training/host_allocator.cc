#include "worker/native/training/host_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <new>
#include <unordered_map>

#include "common/base/sync.h"

namespace regatta {
namespace {

constexpr size_t kLargeBytes = 1 << 20;
constexpr uintptr_t kPageBytes = 4096;
// Free mappings may take the pool beyond the tensors' peak by at most 1 / kSlack of that peak.
constexpr size_t kSlack = 8;

class Pool final : public c10::Allocator {
 public:
  // The pool is never destroyed, since tensors may outlive every static object.
  static Pool& Get() {
    static auto* pool = new Pool;
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* start = bytes < kLargeBytes ? c10::alloc_cpu(bytes) : Take(bytes);
    return {start, start, Free, c10::DeviceType::CPU};
  }
  // oneDNN allocates through this.
  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Mapping {
    void* start;
    size_t bytes;
  };

  static void Free(void* start) {
    if (reinterpret_cast<uintptr_t>(start) % kPageBytes != 0 || !Get().GiveBack(start)) {
      c10::free_cpu(start);
    }
  }

  void* Take(size_t bytes) {
    const Lock lock(mu_);
    const auto same = std::ranges::find(free_, bytes, &Mapping::bytes);
    void* start = nullptr;
    if (same == free_.end()) {
      start = Map(bytes);
    } else {
      start = same->start;
      free_.erase(same);
    }
    lent_[start] = bytes;
    peak_ = std::max(peak_, used_ += bytes);
    return start;
  }

  void* Map(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    for (; !free_.empty() && held_ + bytes > peak_ + peak_ / kSlack; free_.pop_back()) {
      munmap(free_.back().start, free_.back().bytes);
      held_ -= free_.back().bytes;
    }
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    madvise(start, bytes, MADV_HUGEPAGE);
    held_ += bytes;
    return start;
  }

  // False if the memory is not the pool's.
  bool GiveBack(void* start) {
    const Lock lock(mu_);
    const auto loan = lent_.extract(start);
    if (loan.empty()) return false;
    used_ -= loan.mapped();
    free_.push_front({start, loan.mapped()});
    return true;
  }

  Mutex mu_;
  std::unordered_map<void*, size_t> lent_ ABSL_GUARDED_BY(mu_);
  // The latest to be freed comes first.
  std::list<Mapping> free_ ABSL_GUARDED_BY(mu_);
  // In bytes: the memory that is lent out, its peak, and the total of all the mappings.
  size_t used_ ABSL_GUARDED_BY(mu_) = 0;
  size_t peak_ ABSL_GUARDED_BY(mu_) = 0;
  size_t held_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace

void PoolHostTensors() { c10::SetCPUAllocator(&Pool::Get()); }

}  // namespace regatta
