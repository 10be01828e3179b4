#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/core/journal.h"
#include "coordinator/core/roster.h"

namespace regatta {

// Gives each of a job's tasks a unique TaskRef as it is handed out, and later finds from a ref what
// has become of the task.
//
// Invariants:
// - No two tasks of a generation have the same ref.
// - A result that is sent again soon gets the answer that it got before, and changes nothing else.
class Dispatcher {
 public:
  Dispatcher(Journal& journal, Roster& roster) : journal_(journal), roster_(roster) {}

  // Fills in the task's ref and what it needs from the latest stored round, and gives the task to
  // the member.
  void Assign(Member& member, v1::Task task, absl::Time now);
  // Takes back every task, as their generation is over.
  void RecallAll();

  // The member that is working on the task, or null.
  Member* HolderOf(const v1::TaskRef& ref) const;
  // Fails with Aborted if the task is no longer wanted.
  absl::StatusOr<v1::Task> Find(const v1::TaskRef& ref) const;
  // The id of the worker that has the task, or whose failure at it would still count. Empty if the
  // task is over. Aborted if it has yet to be made.
  absl::StatusOr<std::string> OwnerOf(const v1::TaskRef& ref) const;

  // Keeps the answer to a task's result, in case that is sent again.
  void Remember(const v1::TaskRef& ref, const absl::Status& answer);
  // If a result for this task would be stale or repeated, counts it as rejected and returns the
  // answer to give. Returns nothing if the result is wanted.
  std::optional<absl::Status> Screen(const v1::TaskRef& ref, absl::Time now);
  // Adds a Refusal to the job's rejected updates.
  void Count(const absl::Status& refusal, absl::Time now);

 private:
  struct Answer {
    v1::TaskRef ref;
    absl::Status status;
  };

  Journal& journal_;
  Roster& roster_;
  // The number of tasks handed out in this generation.
  uint64_t tasks_made_ = 0;
  std::deque<Answer> answers_;
};

}  // namespace regatta
