#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "common/base/sync.h"
#include "lighthouse/meshes.h"
#include "lighthouse/replica_feed.h"

namespace regatta {

// Gives the Membership and the Meshes a lock and a clock. The functions passed in run under the
// lock, and so must not block.
class LighthouseState {
 public:
  // A replica's stream. It is called under the lock.
  class Subscriber {
   public:
    virtual ~Subscriber() = default;
    virtual const Meshes::Stream& stream() const = 0;
    // Sends what is new, if it can write now. If nothing is new but `idle` is set, it sends a
    // response that says `unchanged`, so that the stream does not look idle.
    virtual void Serve(const Mesh::Standing& standing, ReplicaFeed& feed,
                       absl::Duration heartbeat_timeout, bool idle) = 0;
  };

  explicit LighthouseState(absl::Duration heartbeat_timeout);
  ~LighthouseState();

  // Calls `change(membership, meshes, now)`, and wakes whoever waits for what it changed.
  template <typename Change>
  auto Update(Change change) ABSL_LOCKS_EXCLUDED(mu_) {
    const Lock lock(mu_);
    const absl::Time now = MonotonicNow();
    const absl::Cleanup settle = [&, seen = membership_.revision()]()
                                     ABSL_NO_THREAD_SAFETY_ANALYSIS { Settle(seen, now); };
    return change(membership_, meshes_, now);
  }

  // Calls `change()` under the lock. If that gives true, it serves the subscriber, now and whenever
  // the subscriber's mesh changes.
  void Subscribe(Subscriber& subscriber, const std::function<bool()>& change);
  // Calls `change()` under the lock. The replica has left, and is not served again.
  void Unsubscribe(Subscriber& subscriber, const std::function<void()>& change);

  // The view, once its revision differs from `seen` (which is updated) or after `limit`. Nothing
  // after Stop.
  std::optional<v1::View> AwaitView(uint64_t& seen, absl::Duration limit);
  // Waits at most `limit` for `done`, which it asks whenever the job's mesh changes.
  bool AwaitMesh(const std::string& name, absl::Duration limit,
                 const std::function<bool(Meshes&)>& done);
  // Ends every AwaitView, for good.
  void Stop();

 private:
  struct Audience {
    ReplicaFeed feed;
    std::set<Subscriber*> subscribers;
  };
  // A QuorumName and a term.
  using AudienceKey = std::pair<std::string, uint64_t>;

  void Settle(uint64_t seen, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Serve(Audience& audience, bool idle) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  Membership membership_ ABSL_GUARDED_BY(mu_);
  Meshes meshes_ ABSL_GUARDED_BY(mu_);
  Condition view_changed_;
  std::multimap<std::string, Condition*> listeners_ ABSL_GUARDED_BY(mu_);
  std::map<AudienceKey, Audience> audiences_ ABSL_GUARDED_BY(mu_);
  absl::Time repeated_ ABSL_GUARDED_BY(mu_);
  Latch stopping_;
  std::thread ticker_;
};

}  // namespace regatta
