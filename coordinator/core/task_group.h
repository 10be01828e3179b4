#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/core/roster.h"

namespace regatta {

// An accepted result.
struct Outcome {
  uint32_t shard = 0;
  std::string worker;
  uint64_t incarnation = 0;
  v1::TaskResult result;
  Upload upload;
  // From handing out the task to the result's arrival.
  absl::Duration busy;
  // The samples that were trained, if the workers share one stream of samples.
  std::vector<v1::SampleRange> ranges;
};

// Tasks whose results are used together: the starting weights, one round's training, its scoring
// or evaluation, or the end of a job's scripts. A group decides who does which piece, and when
// there are enough results.
//
// Invariant: a piece has at most one holder and at most one outcome, so nothing counts twice.
// Every call about a member is about one that holds a piece of this group.
class TaskGroup {
 public:
  using Assign = std::function<void(Member&, const v1::Task&)>;

  virtual ~TaskGroup() = default;

  // Gives pieces to available members.
  virtual void Deal(Roster& roster, const Assign& assign, absl::Time now) = 0;
  // Takes back the piece of a member that has gone.
  virtual void Lose(const Member& member, absl::Time now) = 0;
  // Takes back the piece of a member that failed at it. Returns how often the piece has failed, or
  // zero if no other member can take it.
  virtual int Fail(const Member& member) = 0;
  // InvalidArgument, changing nothing, if the result does not fit the piece.
  virtual absl::Status Complete(const Member& member, Outcome outcome) = 0;
  virtual absl::StatusOr<v1::LeaseResponse> Lease(Roster& /*roster*/, const Member& /*member*/,
                                                  uint32_t /*sequence*/, absl::Time /*now*/) {
    return absl::InvalidArgumentError("only training under the balanced partition has leases.");
  }

  // Whether every piece is done.
  virtual bool Whole() const = 0;
  // Whether the pieces that are not done may be given up, `elapsed` after the group began.
  virtual bool MayOmitRest(const Roster& /*roster*/, absl::Duration /*elapsed*/) const {
    return false;
  }
  // Whether the group can never finish, so that the job has to open a new one.
  virtual bool Stuck() const { return false; }
  // In shard order.
  virtual std::vector<Outcome> Outcomes() const = 0;
  virtual std::vector<uint32_t> Omitted() const { return {}; }
};

}  // namespace regatta
