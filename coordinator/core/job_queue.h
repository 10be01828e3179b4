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
    const Rank& rank = ranks_[job.id()] = RankOf(job);
    jobs_[rank] = candidates_[rank] = &job;
    ++revision_;
  }

  void Remove(const std::string& id) {
    const auto rank = ranks_.extract(id);
    if (rank.empty()) return;
    for (auto* jobs : {&jobs_, &candidates_, &set_aside_}) jobs->erase(rank.mapped());
    ++revision_;
  }

  // Takes a job that no free worker suits out of the candidates, until the job changes or
  // Reconsider is called. So the cost of a submission does not grow with such jobs.
  void SetAside(const Job& job) { set_aside_.insert(candidates_.extract(ranks_.at(job.id()))); }
  void Reconsider() { candidates_.merge(set_aside_); }

  auto jobs() const { return std::views::values(jobs_); }
  auto candidates() const { return std::views::values(candidates_); }
  size_t size() const { return jobs_.size(); }
  // It rises whenever a queued job may have changed.
  uint64_t revision() const { return revision_; }

 private:
  std::map<Rank, Job*> jobs_;
  // Each of the jobs is also in one of these two.
  std::map<Rank, Job*> candidates_;
  std::map<Rank, Job*> set_aside_;
  std::map<std::string, Rank> ranks_;
  uint64_t revision_ = 0;
};

}  // namespace regatta
