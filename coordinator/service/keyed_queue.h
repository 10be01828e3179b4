#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "common/base/sync.h"

namespace regatta {

// Runs work on a few threads: in order within a key, and side by side across keys.
class KeyedQueue {
 public:
  explicit KeyedQueue(size_t threads);
  ~KeyedQueue() { Finish(); }

  void Post(const std::string& key, std::function<void()> work);
  // Runs what has been posted, and what that posts. Later work is never run.
  void Finish();

 private:
  void Work();

  Mutex mu_;
  Condition posted_;
  // A key is here while it has work waiting or running.
  std::map<std::string, std::deque<std::function<void()>>> lanes_ ABSL_GUARDED_BY(mu_);
  // The keys with work waiting and none running.
  std::deque<std::string> ready_ ABSL_GUARDED_BY(mu_);
  bool finishing_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace regatta
