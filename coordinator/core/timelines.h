#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

namespace regatta {

// A running job at one moment.
struct Sighting {
  struct Worker {
    std::string id;
    std::string phase;
    bool draining = false;
  };

  std::string job_id;
  std::vector<Worker> workers;
};

// What each job's workers have been doing, built from regular sightings. It reads no clock and
// takes no lock.
//
// Its size is bounded. There are limits on the spans of each worker, on the workers that have left
// a job, and on the jobs that have stopped running. The oldest are dropped first.
class Timelines {
 public:
  struct Span {
    std::string_view phase;
    absl::Time begin;
    absl::Time end;
  };
  struct Lane {
    std::deque<Span> spans;
    std::map<std::string_view, absl::Duration> totals;
    bool present = false;
    // Whether the worker's absence is expected, as after a drain, and so is not shown as a failure.
    bool excused = false;
  };
  struct Job {
    // By worker.
    std::map<std::string, Lane> lanes;
    absl::Time seen;
    bool running = false;
  };

  // `sightings` must cover all the running jobs. Each phase is taken to have lasted since the
  // previous call.
  void Observe(const std::vector<Sighting>& sightings, absl::Time now);
  // By id.
  const std::map<std::string, Job>& jobs() const { return jobs_; }

 private:
  std::map<std::string, Job> jobs_;
  absl::Time last_ = absl::InfiniteFuture();
};

}  // namespace regatta
