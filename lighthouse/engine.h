#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "common/base/sync.h"
#include "lighthouse/meshes.h"

namespace regatta {

// Gives the Membership and the Meshes a lock and a clock. The functions passed in run under the
// lock, and so must not block.
class LighthouseEngine {
 public:
  explicit LighthouseEngine(absl::Duration heartbeat_timeout);
  ~LighthouseEngine();

  // Calls `change(membership, meshes, now)`, and wakes whoever waits for what it changed.
  template <typename Change>
  auto Update(Change change) ABSL_LOCKS_EXCLUDED(mu_) {
    const Lock lock(mu_);
    const absl::Time now = MonotonicNow();
    const absl::Cleanup settle = [&, seen = membership_.revision()]()
                                     ABSL_NO_THREAD_SAFETY_ANALYSIS { Settle(seen, now); };
    return change(membership_, meshes_, now);
  }

  // The view, once it is past `seen` (which is updated) or after `limit`. Nothing after Stop.
  std::optional<v1::View> AwaitView(uint64_t& seen, absl::Duration limit);
  // Waits at most `limit` for `done`, which it asks whenever the job's mesh changes.
  bool AwaitMesh(const std::string& job_id, absl::Duration limit,
                 const std::function<bool(Meshes&)>& done);
  // Ends every AwaitView, for good.
  void Stop();

 private:
  void Settle(uint64_t seen, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  Membership membership_ ABSL_GUARDED_BY(mu_);
  Meshes meshes_ ABSL_GUARDED_BY(mu_);
  std::condition_variable view_changed_;
  std::multimap<std::string, std::condition_variable*> listeners_ ABSL_GUARDED_BY(mu_);
  Latch stopping_;
  std::thread ticker_;
};

}  // namespace regatta
