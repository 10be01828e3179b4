#include "coordinator/service/keyed_queue.h"

#include <utility>

namespace regatta {

KeyedQueue::KeyedQueue(size_t threads) {
  for (size_t i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

void KeyedQueue::Post(const std::string& key, std::function<void()> work) {
  const Lock lock(mu_);
  const auto [lane, is_new] = lanes_.try_emplace(key);
  lane->second.push_back(std::move(work));
  if (!is_new) return;
  ready_.push_back(key);
  posted_.WakeOne();
}

void KeyedQueue::Finish() {
  {
    const Lock lock(mu_);
    finishing_ = true;
    posted_.WakeAll();
  }
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void KeyedQueue::Work() {
  while (true) {
    std::string key;
    std::function<void()> work;
    {
      Lock lock(mu_);
      while (ready_.empty() && !finishing_) lock.Wait(posted_, absl::Hours(1));
      if (ready_.empty()) return;
      key = std::move(ready_.front());
      ready_.pop_front();
      work = std::move(lanes_[key].front());
      lanes_[key].pop_front();
    }
    // The work is run and destroyed outside the lock, as either may post more work.
    std::exchange(work, nullptr)();
    const Lock lock(mu_);
    if (lanes_[key].empty()) {
      lanes_.erase(key);
    } else {
      ready_.push_back(key);
    }
  }
}

}  // namespace regatta
