#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/disk_op.h"
#include "coordinator/core/placement.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// A worker in one of a job's slots.
struct Member {
  std::string id;
  uint64_t incarnation = 0;
  uint32_t slot = 0;
  // Set once the member has loaded its data, and that data fits the job's.
  std::optional<v1::DataSummary> data;
  std::optional<v1::Task> task;
  absl::Time task_start;
  // The member's Replicate task of an earlier generation. A replica's failure can end the
  // generation before the report of it arrives, and the failure must still count.
  v1::TaskRef overtaken;
  bool draining = false;
  // The user who asked for the drain, if one did.
  std::string drained_by;
  // The number of tasks that the member has failed in a row.
  int strikes = 0;
  // The number of failures in a row that were caused by a passing shortage, and so were not
  // strikes.
  int shortages = 0;
  // After a failure, how long the member must wait for its next task. `rest_ends` is set once the
  // wait has begun.
  absl::Duration rest;
  std::optional<absl::Time> rest_ends;
  // The generation that the member last reported to the lighthouse.
  uint64_t claimed_generation = 0;
  // How much of its task the member last told the lighthouse that it has trained, from 0 to 1.
  double trained = 0;

  bool resting() const { return rest > absl::ZeroDuration(); }
  bool ready() const { return data.has_value(); }
  bool available() const { return ready() && !task && !draining && !resting(); }
  bool replicates() const { return task && task->has_replicate(); }
  // Whether the member's task is to load and describe its data, which makes it ready.
  bool loads() const { return task && task->has_describe() && !task->describe().summed(); }
  // Whether its task is part of a TaskGroup.
  bool holds_piece() const { return task && !loads() && !task->has_replicate(); }
};

// A job's members, which slots belong to which workers, and how the workers that are or recently
// were members have fared. It does no I/O, and tells nobody of what it decides.
//
// Invariants:
// - A slot has at most one member, and a member at most one task.
// - Once a slot has an owner, no other worker is seated in it.
// - What it remembers of departed and barred workers is bounded.
class Roster {
 public:
  // After this many failures in a row, a worker or the job is given up.
  static constexpr int kMaxTries = 3;

  // What is to follow from a failed task.
  enum class Penalty {
    kTryAgain,
    // The fault seems to be the worker's. It is barred now, and the caller unseats it.
    kDropWorker,
    kFailJob,
  };

  // `remembered` seeds the workers' speeds, the slots' owners and their data's fingerprints.
  Roster(Plan plan, const std::optional<Progress>& remembered);

  Demand demand() const { return {plan_, owners_, barred_}; }
  std::vector<uint32_t> OpenSlots() const;
  void Seat(uint32_t slot, const v1::WorkerInfo& worker, const std::string& device);
  void Unseat(uint32_t slot);
  // Records that the member has loaded data that fits the job's. If slots have owners, the member
  // now owns its slot.
  void Admit(Member& member, const v1::DataSummary& data);

  // The id of each slot's owner, or "" for a slot that any worker may take. May be empty if no slot
  // has an owner.
  const std::vector<std::string>& owners() const { return owners_; }
  // The fingerprint of the data that the slot's shard has trained on, as of `latest`. Zero if the
  // shard has not trained yet.
  uint32_t FingerprintOf(uint32_t slot, const Progress& latest) const;
  // Writes the owners and the fingerprints into `progress`, so that they commit with every round.
  void NameShards(Progress& progress) const;

  // Makes a member wait after its task failed for a shortage. Returns false if the member has
  // already waited too often.
  bool RestForShortage(Member& member);
  // Counts a failed task. `permanent` means that another try would fail too, and `begun` that the
  // job has stored a round.
  Penalty Strike(Member& member, const std::string& error, bool permanent, bool begun);
  // Keeps this incarnation of the worker out of the job. Users see `why` after the worker's id, as
  // the rest of a sentence.
  void Bar(const Member& member, std::string why);
  // Ends the members' rests and the bars that are over.
  void EndWaits(absl::Time now);
  // Whether EndWaits has a bar still to lift.
  bool has_passing_bars() const;
  // Lifts all bars, and forgets the workers that were lost.
  void Pardon();

  // Records what the lighthouse says of a member.
  void Observe(uint32_t slot, const std::string& job_id, const v1::Member& pulse);
  // Call this before the member is unseated. It counts as a lost worker if it was early in a task.
  void NoteDeparture(const Member& member, absl::Time now);
  // Call this when the job has got further, which shows that it did not cause the loss of workers
  // so far.
  void NoteAdvance();
  // An error if the job seems to kill its workers.
  absl::Status CheckLosses() const;

  // Gives the member a task, whose ref must be set already.
  void Give(Member& member, v1::Task task);
  // The slot of the member that is working on the task, if any.
  std::optional<uint32_t> SlotAt(const v1::TaskRef& ref) const;

  // By slot.
  std::map<uint32_t, Member>& members() { return members_; }
  const std::map<uint32_t, Member>& members() const { return members_; }
  size_t size() const { return members_.size(); }
  // The members that can take a task now, fastest first.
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
  // A task's generation and number.
  using TaskKey = std::pair<uint64_t, uint64_t>;

  struct Tally {
    v1::JobWorker report;
    absl::Time measured = absl::InfinitePast();
    // Numbers the workers in the order in which they left. Zero while the worker is seated.
    uint64_t departure = 0;
  };

  // A bar that expires, since a mesh also drops workers for network faults, which pass. It records
  // how long the worker's last bar was, and when that ends.
  struct PassingBar {
    absl::Duration length;
    std::optional<absl::Time> until;
  };

  bool CanSpare(const Member& member, bool permanent, bool begun) const;

  Plan plan_;
  // Departed workers are remembered up to this number.
  size_t memory_;
  std::map<uint32_t, Member> members_;
  std::map<std::string, Tally> tallies_;
  // Maps from a slot to the last task given in it, and back. The task may have ended since.
  std::map<uint32_t, TaskKey> task_in_;
  std::map<TaskKey, uint32_t> slot_of_;
  uint64_t departures_ = 0;

  // By slot.
  std::vector<std::string> owners_;
  std::vector<uint32_t> fingerprints_;
  // Both are keyed by incarnation. `barred_` holds the reason for each bar.
  std::map<uint64_t, std::string> barred_;
  std::map<uint64_t, PassingBar> passing_bars_;
  // Since the job last advanced: the incarnations that were lost early in a task and are not back.
  std::set<uint64_t> lost_;
  // By slot: the furthest that a task has got since the last result.
  std::map<uint32_t, double> furthest_in_task_;
};

}  // namespace regatta
