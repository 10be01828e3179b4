// Locks that both Clang's thread-safety analysis and ThreadSanitizer understand. The prebuilt
// absl::Mutex is invisible to the sanitizer, and libstdc++'s mutex to the analysis.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <ctime>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"

namespace regatta {

class ABSL_LOCKABLE Mutex {
 private:
  friend class Lock;
  std::mutex mutex_;
};

// A condition variable that times its waits by the monotonic clock. Where libstdc++ was built for
// an old glibc, std::condition_variable uses the wall clock, so its waits last an hour longer when
// that clock is set back an hour.
class Condition {
 public:
  Condition() {
    pthread_condattr_t settings;
    pthread_condattr_init(&settings);
    pthread_condattr_setclock(&settings, CLOCK_MONOTONIC);
    pthread_cond_init(&condition_, &settings);
    pthread_condattr_destroy(&settings);
  }
  Condition(const Condition&) = delete;
  Condition& operator=(const Condition&) = delete;
  ~Condition() { pthread_cond_destroy(&condition_); }

  void WakeOne() { pthread_cond_signal(&condition_); }
  void WakeAll() { pthread_cond_broadcast(&condition_); }

  // The time that its waits go by.
  static absl::Duration Clock() {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return absl::DurationFromTimespec(now);
  }

 private:
  friend class Lock;
  pthread_cond_t condition_{};
};

class ABSL_SCOPED_LOCKABLE Lock {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.mutex_) {}
  ~Lock() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(modernize-use-equals-default): annotated.

  // Releases the lock until `signal` wakes it or `limit` passes. It may wake early.
  void Wait(Condition& signal, absl::Duration limit) {
    const timespec end =
        absl::ToTimespec(Condition::Clock() + std::clamp(limit, {}, absl::Hours(24)));
    pthread_cond_timedwait(&signal.condition_, lock_.mutex()->native_handle(), &end);
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

// A flag that is raised once, and a sleep that it cuts short.
class Latch {
 public:
  void Raise() {
    const Lock lock(mu_);
    raised_ = true;
    signal_.WakeAll();
  }

  // Whether the flag is up, after waiting at most `limit` for it.
  bool Await(absl::Duration limit) const {
    const absl::Duration end = Condition::Clock() + limit;
    Lock lock(mu_);
    while (!raised_ && Condition::Clock() < end) lock.Wait(signal_, end - Condition::Clock());
    return raised_;
  }

  bool raised() const {
    const Lock lock(mu_);
    return raised_;
  }

 private:
  mutable Mutex mu_;
  mutable Condition signal_;
  bool raised_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace regatta
