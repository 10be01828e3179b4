#include "coordinator/service/cluster_runner.h"

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr size_t kDiskThreads = 4;
constexpr absl::Duration kTick = absl::Milliseconds(50);
// Settling looks at every worker. Doing so for each worker's every call would make a round's cost
// the square of their number, so after each Settle there is a rest of this much for each worker.
// Calls during the rest share the next Settle.
constexpr absl::Duration kRestPerWorker = absl::Microseconds(40);

void LogEvents(const std::string& job_id, const AppendLog& log) {
  for (const v1::LogEntry& entry : log.entries) {
    if (entry.kind() == kOutputKind) continue;
    const bool bad = entry.kind().ends_with("failed") || entry.kind() == "rejected" ||
                     entry.kind() == "paused" || entry.kind() == "retrying" ||
                     entry.kind() == "rolled_back";
    WriteLog(bad ? Severity::kWarning : Severity::kInfo,
             absl::StrCat(entry.kind(), ": ", entry.text(),
                          entry.actor().empty() ? "" : " (by " + entry.actor() + ")"),
             {job_id, entry.worker(), entry.round()});
  }
}

}  // namespace

ClusterRunner::ClusterRunner(Store& store)
    : store_(store),
      disk_(kDiskThreads),
      cluster_(UniqueNumber()),
      ticker_([this] { RunTicker(); }) {}

ClusterRunner::~ClusterRunner() {
  Interrupt();
  ticker_.join();
  disk_.Finish();
}

void ClusterRunner::RunTicker() {
  Lock lock(mu_);
  while (!interrupted()) {
    if (const absl::Time now = MonotonicNow(); now < due_) {
      lock.Wait(due_sooner_, due_ - now);
    } else {
      Settle(now);
    }
  }
}

void ClusterRunner::SettleSoon(absl::Time now) {
  if (now >= rested_ || !cluster_.MaySettleLater()) {
    Settle(now);
  } else if (std::exchange(due_, rested_) != rested_) {
    due_sooner_.WakeOne();
  }
}

void ClusterRunner::Settle(absl::Time now, const std::string& job_id, Receipt receipt) {
  cluster_.SetDate(absl::Now());
  Cluster::Effects effects = cluster_.Settle(now);
  const absl::Time settled = MonotonicNow();
  rested_ = settled + std::min(kTick, kRestPerWorker * cluster_.known_workers());
  due_ = settled + kTick;
  for (DiskOp& op : effects.disk_ops) {
    const bool awaited = op.job_id == job_id && (std::holds_alternative<SaveJob>(op.action) ||
                                                 std::holds_alternative<DeleteJob>(op.action));
    const std::string key = op.job_id;
    disk_.Post(
        key, [this, op = std::move(op), own = awaited ? std::exchange(receipt, nullptr) : nullptr] {
          Execute(op, own);
        });
  }
  for (const uint64_t incarnation : effects.reassigned) {
    const auto [first, last] = listeners_.equal_range(incarnation);
    for (auto listener = first; listener != last; ++listener) listener->second->WakeOne();
  }
}

void ClusterRunner::Execute(const DiskOp& op, const Receipt& receipt) {
  if (const auto* log = std::get_if<AppendLog>(&op.action)) LogEvents(op.job_id, *log);
  const DiskResult result = store_.Execute(op);
  if (!std::holds_alternative<AppendLog>(op.action)) {
    Update([&](Cluster& cluster, absl::Time now) { cluster.OnDiskDone(op, result, now); });
  }
  stored_.WakeAll();
  if (receipt != nullptr) receipt->set_value(result.status());
}

absl::Status ClusterRunner::UpdateDurably(const std::string& job_id,
                                          const std::function<absl::Status(Cluster&)>& change) {
  std::future<absl::Status> stored;
  {
    const Lock lock(mu_);
    RETURN_IF_ERROR(change(cluster_));
    const auto receipt = std::make_shared<std::promise<absl::Status>>();
    stored = receipt->get_future();
    Settle(MonotonicNow(), job_id, receipt);
  }
  return Prefixed("this has taken effect, but would not survive a restart yet", stored.get());
}

void ClusterRunner::Flush(const std::string& job_id) {
  const auto reached = std::make_shared<Latch>();
  disk_.Post(job_id, [reached] { reached->Raise(); });
  reached->Await(absl::Seconds(10));
}

bool ClusterRunner::AwaitAssignment(uint64_t incarnation, uint64_t& seen, absl::Duration limit) {
  Lock lock(mu_);
  if (cluster_.AssignmentRevision(incarnation) == seen && !interrupted()) {
    Condition signal;
    const auto listener = listeners_.emplace(incarnation, &signal);
    lock.Wait(signal, limit);
    listeners_.erase(listener);
  }
  const uint64_t revision = cluster_.AssignmentRevision(incarnation);
  return std::exchange(seen, revision) != revision;
}

void ClusterRunner::AwaitStorage(absl::Duration limit) {
  Lock lock(mu_);
  if (!interrupted()) lock.Wait(stored_, limit);
}

void ClusterRunner::Interrupt() {
  const Lock lock(mu_);
  interrupted_.Raise();
  due_sooner_.WakeOne();
  stored_.WakeAll();
  for (const auto& [incarnation, signal] : listeners_) signal->WakeOne();
}

Upload ClusterRunner::NewUpload() {
  // The last copy may go under the lock, and removing a large file takes a while.
  const auto remove = [this](const std::string* path) {
    disk_.Post("", [path = *path] { Discard(path); });
    delete path;
  };
  return {new std::string(store_.NewSpoolPath()), remove};
}

}  // namespace regatta
