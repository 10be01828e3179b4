#pragma once

#include <map>
#include <optional>
#include <vector>

#include "coordinator/core/task_group.h"

namespace regatta {

// A group whose pieces are known when it begins.
class FixedGroup final : public TaskGroup {
 public:
  struct Piece {
    v1::Task task;
    // The piece's shard. The member in the slot of this number is preferred for the piece.
    uint32_t slot = 0;
  };

  struct Rules {
    // Whether a piece can be done only in its own slot, as with local data.
    bool bound = false;
    // How many pieces are wanted. Earlier ones are preferred.
    size_t quota = 0;
    // How many pieces are enough after `deadline`, or when the owners of the rest are absent.
    size_t needed = 0;
    absl::Duration deadline = absl::InfiniteDuration();
    // Whether the pieces outnumber the workers, and so queue for them. No piece is given up while
    // it queues, and the deadline runs from when the last piece was handed out.
    bool in_turn = false;
    // Whether the worker in a piece's slot has a state that no other worker has. The piece then
    // waits for that member, even while its script restarts.
    bool stateful = false;
  };

  FixedGroup(std::vector<Piece> pieces, Rules rules);

  void Deal(Roster& roster, const Assign& assign, absl::Time now) override;
  void Lose(const Member& member, absl::Time now) override;
  int Fail(const Member& member) override;
  absl::Status Complete(const Member& member, Outcome outcome) override;
  bool Whole() const override { return done_ >= rules_.quota; }
  bool MayOmitRest(const Roster& roster, absl::Duration elapsed) const override;
  std::vector<Outcome> Outcomes() const override;
  std::vector<uint32_t> Omitted() const override;

 private:
  struct State {
    Piece piece;
    bool held = false;
    int failures = 0;
    // How often the piece's latest holder has been lost while it held the piece.
    int losses = 0;
    // The piece's latest holder, which may have a snapshot of it. No other worker gets the piece
    // before `kept_until`.
    std::string worker = {};
    absl::Time kept_until = absl::InfinitePast();
    // The time spent on the piece by holders that were then lost.
    absl::Duration worked = {};
    std::optional<Outcome> outcome = std::nullopt;
  };

  // The indices of the pieces that should be handed out, and could be.
  std::vector<size_t> Waiting(const Roster& roster) const;
  bool Suits(const State& state, const Member& member, const Roster& roster, absl::Time now) const;
  State& Release(const Member& member);

  std::vector<State> states_;
  Rules rules_;
  // From a slot to the index of the piece that its member holds.
  std::map<uint32_t, size_t> holdings_;
  size_t done_ = 0;
  // The pieces before this one are done.
  size_t first_open_ = 0;
  // When a piece was last handed out, and how long before the last call of Deal that was.
  absl::Time last_dealt_;
  absl::Duration since_dealt_;
};

}  // namespace regatta
