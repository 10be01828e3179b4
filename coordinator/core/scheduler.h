#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/job_queue.h"

namespace regatta {

// A live worker that may be given work.
struct Offer {
  const v1::WorkerInfo* worker = nullptr;
  bool seated = false;
  // The job and slot in which the worker last worked.
  std::string_view last_job;
  uint32_t last_slot = 0;
};

// Gives free workers to jobs: first back to the job they had, then to running jobs with open slots,
// then to the queue. A queued job that could start if other jobs ended reserves the free workers
// that it needs, so that smaller jobs cannot starve it. A job that could not start even then
// reserves none.
class Scheduler {
 public:
  // `offers` must be sorted by worker id. Returns the queued jobs that this call has started.
  std::vector<Job*> Place(std::vector<Job*> running, JobQueue& queue,
                          const std::vector<Offer>& offers, absl::Time now);

  // Why a queued job, or a running one with fewer than its minimum, does not have its workers.
  std::string Explain(const Job& job, const std::vector<Offer>& offers, absl::Time now) const;

 private:
  // All that decides whether a queued job can start, apart from the time.
  struct Outlook {
    uint64_t queue_revision = 0;
    // The incarnations of the free workers, and of all workers.
    std::vector<uint64_t> free;
    std::vector<uint64_t> everyone;

    bool operator==(const Outlook&) const = default;
  };

  std::vector<Job*> StartQueued(JobQueue& queue, Workers free, const Workers& everyone,
                                absl::Time now);
  void RequeueStarved(const std::vector<Job*>& running, size_t queued, absl::Time now);

  // The queue is scanned again only when the outlook has changed, or a job has waited long enough
  // for more workers. So a running job's rounds cost the same however long the queue is.
  Outlook outlook_;
  absl::Time next_timeout_ = absl::InfiniteFuture();

  // By job id: since when a queued job could start with its minimum, and since when a running job
  // has had less.
  std::map<std::string, absl::Time> startable_since_;
  std::map<std::string, absl::Time> short_since_;
};

}  // namespace regatta
