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
    // Its shard, and the slot that has the first right to it.
    uint32_t slot = 0;
  };

  struct Rules {
    // Whether a piece can be done only in its own slot, as with local data.
    bool bound = false;
    // How many pieces are wanted. Earlier ones are preferred.
    size_t quota = 0;
    // How many are enough after `deadline`, or when the owners of the rest are absent.
    size_t needed = 0;
    absl::Duration deadline = absl::InfiniteDuration();
    // The pieces outnumber the workers, and queue for them. None is given up while it waits, and
    // the deadline runs from when the last was handed out.
    bool in_turn = false;
    // A piece's own slot has a state that no other has. So it waits for a member that is there,
    // also while that restarts.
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
    // How often its latest holder has been lost with it.
    int losses = 0;
    // Its latest holder, who may have a snapshot of it. Nobody else gets it before `kept_until`.
    std::string worker = {};
    absl::Time kept_until = absl::InfinitePast();
    // By holders that were lost.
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
