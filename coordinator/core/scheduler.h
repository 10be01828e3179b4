#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/job.h"

namespace regatta {

// A live worker that may be given work.
struct Offer {
  const v1::WorkerInfo* worker = nullptr;
  bool seated = false;
  // Where it last worked.
  std::string_view last_job;
  uint32_t last_slot = 0;
};

// The order of the queue: by priority, then by age.
bool ComesBefore(const Job* a, const Job* b);

// Gives free workers to jobs: first back to the job they had, then to running jobs with open
// slots, then to the queue. A queued job that cannot start yet,
// but would if other jobs ended, holds the free workers that it needs, so smaller jobs cannot
// starve it; one that fits nowhere holds none.
class Scheduler {
 public:
  // `jobs` are the queued and the running ones. `offers` are in the order of their ids.
  void Place(std::vector<Job*> jobs, const std::vector<Offer>& offers, absl::Time now);

  // Why a queued job, or a running one with fewer than its minimum, does not have its workers.
  std::string Explain(const Job& job, const std::vector<Offer>& offers, absl::Time now) const;

 private:
  void RequeueStarved(const std::vector<Job*>& jobs, absl::Time now);

  // By job id: since when a queued job could start with its minimum, and since when a running job
  // has had less.
  std::map<std::string, absl::Time> startable_since_;
  std::map<std::string, absl::Time> short_since_;
};

}  // namespace regatta
