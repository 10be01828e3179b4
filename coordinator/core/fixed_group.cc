#include "coordinator/core/fixed_group.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

// The limits on how long a piece is kept for a lost worker. No worker restarts faster than the
// lower limit.
constexpr absl::Duration kShortestKeep = absl::Seconds(1);
constexpr absl::Duration kLongestKeep = absl::Seconds(10);
// After this many losses, a worker that keeps coming and going gives its piece up to one that
// stays.
constexpr int kMostLosses = 3;

}  // namespace

FixedGroup::FixedGroup(std::vector<Piece> pieces, Rules rules) : rules_(rules) {
  for (Piece& piece : pieces) states_.push_back({.piece = std::move(piece)});
}

std::vector<size_t> FixedGroup::Waiting(const Roster& roster) const {
  std::vector<size_t> waiting;
  for (size_t i = first_open_; i < states_.size(); ++i) {
    // Enough for every member, even with a piece kept for each that was lost.
    if (rules_.in_turn && waiting.size() > 2 * roster.size()) break;
    if (done_ + holdings_.size() + waiting.size() >= rules_.quota) break;
    const State& state = states_[i];
    const bool possible = !rules_.bound || roster.members().contains(state.piece.slot);
    if (possible && !state.held && !state.outcome) waiting.push_back(i);
  }
  return waiting;
}

bool FixedGroup::Suits(const State& state, const Member& member, const Roster& roster,
                       absl::Time now) const {
  if (rules_.stateful && member.slot != state.piece.slot && state.failures < 2 &&
      state.losses < kMostLosses) {
    const auto owner = roster.members().find(state.piece.slot);
    if (owner != roster.members().end() && !owner->second.draining) return false;
  }
  if (state.worker != member.id) return now >= state.kept_until;
  // The last try goes to another worker, if there is one, to tell a bad piece from a bad machine.
  return (state.failures < 2 && state.losses < kMostLosses) ||
         std::ranges::none_of(roster.members(), [&](const auto& entry) {
           return entry.first != member.slot && entry.second.ready();
         });
}

void FixedGroup::Deal(Roster& roster, const Assign& assign, absl::Time now) {
  const std::vector<size_t> waiting = Waiting(roster);
  since_dealt_ = now - last_dealt_;
  if (waiting.empty()) return;
  const std::vector<Member*> available = roster.Available();
  const auto deal_where = [&](auto matches) {
    for (Member* member : available) {
      for (const size_t index : waiting) {
        State& state = states_[index];
        if (!member->available()) break;
        if (state.held || !matches(state, *member)) continue;
        if (!rules_.bound && !Suits(state, *member, roster, now)) continue;
        state.held = true;
        last_dealt_ = now;
        since_dealt_ = absl::ZeroDuration();
        if (state.worker != member->id) state.losses = 0;
        state.worker = member->id;
        holdings_[member->slot] = index;
        assign(*member, state.piece.task);
      }
    }
  };
  if (!rules_.bound) deal_where([](const State& s, const Member& m) { return s.worker == m.id; });
  deal_where([](const State& s, const Member& m) { return s.piece.slot == m.slot; });
  if (!rules_.bound) deal_where([](const State&, const Member&) { return true; });
}

FixedGroup::State& FixedGroup::Release(const Member& member) {
  State& state = states_[holdings_.extract(member.slot).mapped()];
  state.held = false;
  return state;
}

// The piece is kept for the lost worker for a while, because waiting for a restart costs little
// compared with starting the piece again.
void FixedGroup::Lose(const Member& member, absl::Time now) {
  State& state = Release(member);
  state.worked += now - member.task_start;
  if (++state.losses >= kMostLosses) {
    state.kept_until = absl::InfinitePast();
  } else if (state.piece.task.has_train() && !member.draining &&
             state.worked / 2 >= kShortestKeep) {
    state.kept_until = now + std::min(state.worked / 2, kLongestKeep);
  }
}

int FixedGroup::Fail(const Member& member) {
  State& state = Release(member);
  state.kept_until = absl::InfinitePast();
  return rules_.bound ? 0 : ++state.failures;
}

absl::Status FixedGroup::Complete(const Member& member, Outcome outcome) {
  State& state = states_[holdings_.at(member.slot)];
  const v1::Task& task = state.piece.task;
  outcome.ranges.assign(task.train().ranges().begin(), task.train().ranges().end());
  uint64_t expected = rules_.bound ? 0 : SizeOf(task.evaluate().range());
  for (const v1::SampleRange& range : outcome.ranges) expected += SizeOf(range);
  // Test samples whose targets are all ignored do not count.
  const bool some_ignored = task.has_evaluate() && outcome.result.samples() < expected;
  if (expected > 0 && outcome.result.samples() != expected && !some_ignored) {
    return absl::InvalidArgumentError(
        absl::StrCat("it covers ", outcome.result.samples(), " samples, not ", expected, "."));
  }
  Release(member);
  outcome.shard = state.piece.slot;
  state.outcome = std::move(outcome);
  ++done_;
  while (first_open_ < states_.size() && states_[first_open_].outcome) ++first_open_;
  return absl::OkStatus();
}

bool FixedGroup::MayOmitRest(const Roster& roster, absl::Duration elapsed) const {
  if (rules_.in_turn) {
    return done_ >= rules_.needed && done_ + holdings_.size() == rules_.quota &&
           std::min(elapsed, since_dealt_) >= rules_.deadline;
  }
  return done_ >= rules_.needed &&
         (elapsed >= rules_.deadline || (holdings_.empty() && Waiting(roster).empty()));
}

std::vector<Outcome> FixedGroup::Outcomes() const {
  std::vector<Outcome> outcomes;
  for (const State& state : states_) {
    if (state.outcome) outcomes.push_back(*state.outcome);
  }
  std::ranges::stable_sort(outcomes, {}, &Outcome::shard);
  return outcomes;
}

std::vector<uint32_t> FixedGroup::Omitted() const {
  std::vector<uint32_t> omitted;
  for (size_t i = 0; i < rules_.quota; ++i) {
    if (!states_[i].outcome) omitted.push_back(states_[i].piece.slot);
  }
  std::ranges::sort(omitted);
  return omitted;
}

}  // namespace regatta
