#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "absl/time/time.h"
#include "regatta/internal/store.pb.h"

namespace regatta {

// How fast a running job goes, and what its failures have cost. It reads no clock.
//
// The job's time is cut into stretches, each of which ends when the job gets further than it has
// been. A failure's cost is the time that its stretch took, less the usual time for that many
// rounds.
class Pace {
 public:
  // How far a job has got.
  struct Mark {
    uint64_t round = 0;
    uint64_t samples = 0;
  };

  // The totals go to `times`, which is stored with the job.
  explicit Pace(internal::RunTimes& times) : times_(times) {}

  // Call it often while the job runs. Gives whether a failure's cost has just become known.
  bool Observe(Mark mark, absl::Time now);
  // Counts a failure. `unseen` is time that has passed while no coordinator was running.
  void OnFailure(absl::Duration unseen = absl::ZeroDuration());
  // Call this when the job has stopped running.
  void Stop();

  // The time that counts towards `time_limit`.
  absl::Duration TimeUsed() const {
    return absl::Seconds(times_.run_seconds() - times_.limit_from_seconds());
  }
  void RestartLimit() { times_.set_limit_from_seconds(times_.run_seconds()); }

  // Fills in the times and failures of `status`, whose rounds must be set already. `rounds_done` is
  // how much of the work in flight has been trained, in rounds, if that is known.
  void Describe(double rounds_done, v1::JobStatus& status) const;

 private:
  struct Arrival {
    Mark mark;
    absl::Time time;
  };

  void EndStretch(uint64_t rounds);

  internal::RunTimes& times_;
  // Where the job stood when it began to run, and after each stretch of about the last minute.
  std::deque<Arrival> recent_;
  // Whether `recent_` still begins with the stretch in which the workers loaded their data.
  bool loading_counts_ = true;
  absl::Time now_;
  // These three describe the current stretch: whether it is the first, which includes the time for
  // loading, whether it has had a failure, and how long no coordinator was running.
  bool first_ = true;
  bool disturbed_ = false;
  absl::Duration unseen_;
};

}  // namespace regatta
