#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/time.h"
#include "coordinator/core/job.h"
#include "coordinator/core/scheduler.h"
#include "coordinator/core/timelines.h"
#include "regatta/v1/coordinator.pb.h"

namespace regatta {

// The coordinator's whole state: jobs, workers, and the lighthouse's last view. It reads no clock,
// takes no lock and does no I/O. Tell it of an event, then call Settle and carry out the effects.
//
// Invariant: a worker sits in at most one slot, and only while the lighthouse counts its
// incarnation as alive and it has not been out of our reach for a heartbeat timeout.
class Cluster {
 public:
  struct Effects {
    std::vector<DiskOp> disk_ops;
    // Incarnations whose assignment has changed.
    std::vector<uint64_t> reassigned;
  };

  // `seed` is random, and new in each process.
  explicit Cluster(uint64_t seed) : seed_(seed) {}

  // The record is on disk already.
  void AddJob(JobRecord record, std::optional<Progress> progress);
  // A job whose record cannot be read. It can only be deleted.
  void AddDamaged(const std::string& id) { damaged_.insert(id); }
  // Records a deleted job, so that workers which still have its files are told to remove them.
  void AddDeleted(const std::string& id) { deleted_.insert(id); }
  // Finds a job so that the caller can tell it of an event. The NotFound error tells the user how
  // to list the ids.
  absl::StatusOr<Job*> FindJob(const std::string& id);
  // The id of the one job that has `text` as its id or its name, or whose id starts with it.
  // InvalidArgument names the jobs if there are several.
  absl::StatusOr<std::string> Identify(const std::string& text) const;
  // Gives the job the settings of `changed`, and with `resume` queues it again. Nothing changes if
  // either the settings or the resume is refused. Returns a description of each change.
  absl::StatusOr<std::vector<std::string>> Change(const std::string& id, const v1::JobSpec& changed,
                                                  bool resume, const std::string& actor);
  absl::Status Delete(const std::string& id);
  void OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now);

  // Sets the wall-clock time, which is only shown to users. No decision depends on it.
  void SetDate(absl::Time date) { date_ = date; }

  // A worker may have several connections at once while an old one times out.
  absl::Status Attach(const v1::AttendRequest& request);
  void Detach(uint64_t incarnation, absl::Time now);
  void OnReport(const v1::ReportRequest& report);
  // For each of `job_ids` that has succeeded or been deleted, says which files the worker may
  // remove.
  std::vector<v1::JobRelease> Releases(const std::string& worker_id,
                                       const std::vector<std::string>& job_ids) const;
  // Whether a worker that reports regularly has stopped, so that its connection should be closed.
  bool IsSilent(uint64_t incarnation, absl::Time now) const;
  // Tells a worker to exit. With `at_once` it is evicted, and otherwise it finishes its task first.
  absl::Status Dismiss(const std::string& worker_id, bool at_once, const std::string& actor);

  void OnView(const v1::View& view);
  // Until the next view, the last one stands.
  void OnLighthouseLost() { lighthouse_reachable_ = false; }

  // From now on no job begins a new group of tasks.
  void BeginShutdown(absl::Time now) { stopping_since_ = stopping_since_.value_or(now); }
  bool stopping() const { return stopping_since_.has_value(); }

  // Acts on the events so far, and returns what the caller must now do. Call it several times a
  // second even without events: a longer gap is taken to mean that the coordinator was paused.
  Effects Settle(absl::Time now);
  // Whether Settle may be put off while more events and queries arrive. It may not once a worker
  // has lost its seat, which always leaves a log entry in the outbox. Nor may it during shutdown,
  // when Quiet must not be asked while a task group has yet to be closed.
  bool MaySettleLater() const { return outbox_.empty() && !stopping(); }

  // What the worker should be doing now. Nothing while it is not known whether the worker is alive.
  std::optional<v1::Assignment> AssignmentOf(uint64_t incarnation) const;
  // A number that rises whenever the worker's assignment changes.
  uint64_t AssignmentRevision(uint64_t incarnation) const {
    return workers_.at(incarnation).revision;
  }
  bool IsStopping(const std::string& id) const {
    return jobs_.contains(id) && jobs_.at(id)->stopping();
  }
  absl::StatusOr<v1::GetJobResponse> GetJob(const std::string& id, absl::Time now) const;
  // Oldest first. With `active_only`, only the queued and the running.
  std::vector<v1::JobStatus> ListJobs(bool active_only, absl::Time now) const;
  // The job's settings as of its submission, or of the last change that affected more than its
  // place in the queue.
  std::shared_ptr<const v1::JobSpec> SpecOf(const std::string& id) const {
    return jobs_.at(id)->plan().spec;
  }
  std::vector<v1::WorkerStatus> ListWorkers() const;
  std::map<v1::JobState, size_t> CountJobs() const;
  // What each seated worker is doing.
  std::vector<Sighting> Sightings() const;
  // Empty if that incarnation is not known.
  std::string IdOf(uint64_t incarnation) const;
  size_t known_workers() const { return workers_.size(); }
  // The number of jobs that are queued or running.
  size_t active_jobs() const;
  bool lighthouse_reachable() const { return lighthouse_reachable_; }
  absl::Duration heartbeat_timeout() const { return heartbeat_timeout_; }
  // Whether stopping now would lose no work.
  bool Quiet(absl::Time now) const;

 private:
  // What decides a worker's assignment, so that a change can be noticed. The fields are: alive,
  // draining, job, slot, generation, task, pausing, main.
  using Fingerprint = std::tuple<bool, bool, std::string, uint32_t, uint64_t, uint64_t, bool, bool>;

  struct Worker {
    v1::WorkerInfo info;
    std::string last_job;
    uint32_t last_slot = 0;
    int connections = 0;
    absl::Time detached;
    bool draining = false;
    bool evicted = false;
    std::string dismissed_by;
    bool reports_regularly = false;
    // The time of the first Settle after the worker's last call. Infinite until that Settle.
    absl::Time heard = absl::InfiniteFuture();
    // Derived from the jobs' rosters by FindSeats.
    Job* job = nullptr;
    uint32_t slot = 0;
    Fingerprint announced;
    uint64_t revision = 0;
  };

  // What the lighthouse says of this incarnation; null if it is not alive.
  const v1::Member* Pulse(const Worker& worker) const;
  const v1::Quorum& QuorumOf(const Job& job) const;
  absl::Status NoSuchJob(const std::string& id) const;
  void NoticePause(absl::Time now);
  void DropLostWorkers(absl::Time now);
  void FindSeats();
  std::vector<Offer> Offers() const;
  bool AdvanceJobs(absl::Time now);
  Fingerprint FingerprintOf(const Worker& worker) const;
  // The queued jobs, in the order in which they get workers.
  std::vector<const Job*> Queue() const;
  v1::JobStatus Describe(const Job& job, const std::vector<Offer>& offers,
                         const std::vector<const Job*>& queue, absl::Time now) const;

  uint64_t seed_;
  absl::Time date_;
  std::vector<DiskOp> outbox_;
  std::map<std::string, std::unique_ptr<Job>> jobs_;
  // The jobs that Settle looks at. Every other job is dormant.
  std::map<std::string, Job*> active_;
  JobQueue queue_;
  std::set<std::string> damaged_;
  std::set<std::string> deleted_;
  // By incarnation.
  std::map<uint64_t, Worker> workers_;
  // Incarnations that went out of reach before they heard that they were dismissed.
  std::deque<uint64_t> dismissed_;
  Scheduler scheduler_;
  PauseDetector pause_;
  std::optional<absl::Time> stopping_since_;

  bool lighthouse_reachable_ = false;
  uint64_t lighthouse_incarnation_ = 0;
  absl::Duration heartbeat_timeout_ = absl::Seconds(5);
  std::map<std::string, v1::Member> alive_;
  // Workers that were alive under an earlier lighthouse. They still count as alive until the new
  // lighthouse has settled.
  std::map<std::string, v1::Member> unconfirmed_;
  // By job id and key digest.
  std::map<std::pair<std::string, std::string>, v1::Quorum> quorums_;
};

}  // namespace regatta
