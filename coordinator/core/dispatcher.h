#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/core/journal.h"
#include "coordinator/core/roster.h"

namespace regatta {

// Gives a job's tasks their refs as they go out, and tells by a ref what has become of a task.
//
// Invariants:
// - No two tasks of a generation have the same ref.
// - A result that is sent again soon gets the answer that it got before, and changes nothing else.
class Dispatcher {
 public:
  Dispatcher(Journal& journal, Roster& roster) : journal_(journal), roster_(roster) {}

  // Completes the task with what the stored round says, and gives it to the member.
  void Assign(Member& member, v1::Task task, absl::Time now);
  // Takes back every task, as their generation is over.
  void RecallAll();

  // Null if nobody is at that task.
  Member* HolderOf(const v1::TaskRef& ref) const;
  // Aborted: the task is not wanted.
  absl::StatusOr<v1::Task> Find(const v1::TaskRef& ref) const;
  // The id of the worker that has the task, or whose failure at it would still count. Empty if the
  // task is over. Aborted if it has yet to be made.
  absl::StatusOr<std::string> OwnerOf(const v1::TaskRef& ref) const;

  // Keeps the answer to a task's result, in case that is sent again.
  void Remember(const v1::TaskRef& ref, const absl::Status& answer);
  // The answer to a stale or repeated result, which it counts. Nothing if the result is wanted.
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
  // In this generation.
  uint64_t tasks_made_ = 0;
  std::deque<Answer> answers_;
};

}  // namespace regatta
