#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/base/sync.h"
#include "common/base/time.h"
#include "coordinator/core/cluster.h"
#include "coordinator/service/keyed_queue.h"
#include "coordinator/storage/store.h"

namespace regatta {

// Gives the Cluster a lock, a clock and a disk. The functions passed in run under the lock, and so
// must not block.
class ClusterRunner {
 public:
  explicit ClusterRunner(Store& store);
  ~ClusterRunner();

  Store& store() { return store_; }

  // Calls `change(cluster, now)`, and has the effects carried out now or very soon.
  template <typename Change>
  auto Update(Change change) ABSL_LOCKS_EXCLUDED(mu_) {
    const Lock lock(mu_);
    const absl::Time now = MonotonicNow();
    cluster_.SetDate(absl::Now());
    const absl::Cleanup settle = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { SettleSoon(now); };
    return change(cluster_, now);
  }

  template <typename Query>
  auto Read(Query query) ABSL_LOCKS_EXCLUDED(mu_) {
    const Lock lock(mu_);
    return query(std::as_const(cluster_), MonotonicNow());
  }

  // Like Update, and then waits until the change to that job is on disk.
  absl::Status UpdateDurably(const std::string& job_id,
                             const std::function<absl::Status(Cluster&)>& change);
  // Waits for the job's disk operations so far, but for at most ten seconds.
  void Flush(const std::string& job_id);

  // Waits at most `limit` for the worker's assignment to differ from `seen`, which it updates.
  bool AwaitAssignment(uint64_t incarnation, uint64_t& seen, absl::Duration limit);
  // Waits at most `limit` for anything to be stored.
  void AwaitStorage(absl::Duration limit);
  // Ends the waits of AwaitAssignment and AwaitStorage, now and in future.
  void Interrupt();
  bool interrupted() const { return interrupted_.raised(); }

  Upload NewUpload();

 private:
  using Receipt = std::shared_ptr<std::promise<absl::Status>>;

  // `receipt` gets the result of the first SaveJob or DeleteJob for `job_id`.
  void Settle(absl::Time now, const std::string& job_id = "", Receipt receipt = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void SettleSoon(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void RunTicker() ABSL_LOCKS_EXCLUDED(mu_);
  void Execute(const DiskOp& op, const Receipt& receipt) ABSL_LOCKS_EXCLUDED(mu_);

  Store& store_;
  // Outlives the cluster, whose uploads post their removal to it.
  KeyedQueue disk_;
  Mutex mu_;
  Cluster cluster_ ABSL_GUARDED_BY(mu_);
  // When the next event may be settled, and when the ticker settles if nothing has.
  absl::Time rested_ ABSL_GUARDED_BY(mu_);
  absl::Time due_ ABSL_GUARDED_BY(mu_);
  Condition due_sooner_;
  std::multimap<uint64_t, Condition*> listeners_ ABSL_GUARDED_BY(mu_);
  Condition stored_;
  Latch interrupted_;
  std::thread ticker_;
};

}  // namespace regatta
