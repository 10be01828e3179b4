#pragma once

#include <cstdint>
#include <map>
#include <ranges>
#include <string>
#include <tuple>

#include "coordinator/core/job.h"

namespace regatta {

// The queued jobs, in the order in which they get workers: by priority, and then by age.
class JobQueue {
 public:
  using Rank = std::tuple<int64_t, absl::Time, std::string>;
  static Rank RankOf(const Job& job) {
    return {-int64_t{job.spec().priority()}, FromProto(job.record().submit_time()), job.id()};
  }

  // Call this for a job that may have changed. Afterwards the job is in the queue only if its state
  // is queued.
  void Update(Job& job) {
    Remove(job.id());
    if (!job.queued()) return;
    jobs_[ranks_[job.id()] = RankOf(job)] = &job;
    ++revision_;
  }

  void Remove(const std::string& id) {
    const auto rank = ranks_.extract(id);
    if (rank.empty()) return;
    jobs_.erase(rank.mapped());
    ++revision_;
  }

  auto jobs() const { return std::views::values(jobs_); }
  size_t size() const { return jobs_.size(); }
  // It rises whenever a queued job may have changed.
  uint64_t revision() const { return revision_; }

 private:
  std::map<Rank, Job*> jobs_;
  std::map<std::string, Rank> ranks_;
  uint64_t revision_ = 0;
};

}  // namespace regatta
