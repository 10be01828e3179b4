// Locks that both Clang's thread-safety analysis and ThreadSanitizer understand. The prebuilt
// absl::Mutex is invisible to the sanitizer, and libstdc++'s mutex to the analysis.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"

namespace regatta {

class ABSL_LOCKABLE Mutex {
 private:
  friend class Lock;
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE Lock {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.mutex_) {}
  ~Lock() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(modernize-use-equals-default): annotated.

  // Releases the lock until `signal` is notified or `limit` passes. It may wake early.
  void Wait(std::condition_variable& signal, absl::Duration limit) {
    signal.wait_for(lock_, absl::ToChronoMicroseconds(limit));
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

// A flag that is raised once, and a sleep that it cuts short.
class Latch {
 public:
  void Raise() {
    const std::scoped_lock lock(mutex_);
    raised_ = true;
    signal_.notify_all();
  }

  // Whether the flag is up, after waiting at most `limit` for it.
  bool Await(absl::Duration limit) const {
    std::unique_lock lock(mutex_);
    return signal_.wait_for(lock, absl::ToChronoMicroseconds(limit), [this] { return raised_; });
  }

  bool raised() const {
    const std::scoped_lock lock(mutex_);
    return raised_;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable signal_;
  bool raised_ = false;
};

}  // namespace regatta
