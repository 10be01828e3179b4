#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/disk_op.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// A worker in one of a job's slots.
struct Member {
  std::string id;
  uint64_t incarnation = 0;
  uint32_t slot = 0;
  // Set once it has loaded its data, and that fits the job's.
  std::optional<v1::DataSummary> data;
  std::optional<v1::Task> task;
  absl::Time task_start;
  // A replica's failure can end the generation before its report arrives, and must still count.
  v1::TaskRef overtaken;
  bool draining = false;
  // The user who asked for that, if one did.
  std::string drained_by;
  // Tasks that it has failed in a row.
  int strikes = 0;
  // Failures in a row that were put down to a shortage, and so were no strikes.
  int shortages = 0;
  // After a failure: how long it is to wait for its next task, and once that has begun, until when.
  absl::Duration rest;
  std::optional<absl::Time> rest_ends;
  // As the lighthouse last heard it.
  uint64_t claimed_generation = 0;

  bool resting() const { return rest > absl::ZeroDuration(); }
  bool ready() const { return data.has_value(); }
  bool available() const { return ready() && !task && !draining && !resting(); }
};

// A job's members, and what is known of the workers that are or recently were among them.
class Crew {
 public:
  // `remembered` seeds the workers' speeds.
  Crew(uint32_t slots, const std::optional<Progress>& remembered);

  void Seat(uint32_t slot, const v1::WorkerInfo& worker, const std::string& device);
  void Unseat(uint32_t slot);

  // `task` has its ref.
  void Give(Member& member, v1::Task task);
  // Of a member that is at that task.
  std::optional<uint32_t> SlotAt(const v1::TaskRef& ref) const;

  // By slot.
  std::map<uint32_t, Member>& members() { return members_; }
  const std::map<uint32_t, Member>& members() const { return members_; }
  size_t size() const { return members_.size(); }
  // Those that can take a task now, fastest first.
  std::vector<Member*> Available();

  // Whether the worker is a member, or recently was.
  bool Knows(const std::string& id) const { return tallies_.contains(id); }
  // Samples per second; zero if unknown.
  double Speed(const std::string& id) const;
  // Empty if unknown.
  std::string DeviceOf(const std::string& id) const;
  absl::Time MeasuredAt(const std::string& id) const;
  // Blends a measurement into the speed; a `weight` of 1 replaces it.
  void Measure(const std::string& id, double speed, double weight, absl::Time now);
  void NoteError(const std::string& id, const std::string& error);
  void NotePrecision(const std::string& id, const std::string& precision);

  // One entry per known worker, by id, with the committed figures of `progress` and phase "left".
  std::vector<v1::JobWorker> Report(const std::optional<Progress>& progress) const;

 private:
  // Generation and number.
  using TaskKey = std::pair<uint64_t, uint64_t>;

  struct Tally {
    v1::JobWorker report;
    absl::Time measured = absl::InfinitePast();
    // In the order of leaving; zero while seated.
    uint64_t departure = 0;
  };

  // Departed workers are remembered up to this number.
  size_t memory_;
  std::map<uint32_t, Member> members_;
  std::map<std::string, Tally> tallies_;
  // The last task given in each slot, both ways. It may have ended since.
  std::map<uint32_t, TaskKey> task_in_;
  std::map<TaskKey, uint32_t> slot_of_;
  uint64_t departures_ = 0;
};

}  // namespace regatta
