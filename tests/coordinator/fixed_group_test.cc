#include "coordinator/core/fixed_group.h"

#include "tests/support.h"

namespace regatta {
namespace {

TEST(FixedGroup, AShardThatQueuedHasTheWholeDeadlineOnceItIsHandedOut) {
  Roster roster(Plan(JobWith({})), std::nullopt);
  roster.Seat(0, v1::WorkerInfo(), "CPU");
  Member& member = roster.members().at(0);
  member.data.emplace();
  FixedGroup group({{{}, 0}, {{}, 1}},
                   {.quota = 2, .needed = 1, .deadline = absl::Seconds(10), .in_turn = true});
  const auto may_omit_at = [&](double seconds) {
    group.Deal(roster, [](Member& given, const v1::Task& task) { given.task = task; }, At(seconds));
    return group.MayOmitRest(roster, absl::Seconds(seconds));
  };
  EXPECT_FALSE(may_omit_at(0));
  ASSERT_OK(group.Complete(member, {}));
  member.task.reset();
  member.rest = absl::Seconds(1);
  EXPECT_FALSE(may_omit_at(50));
  member.rest = absl::ZeroDuration();
  EXPECT_FALSE(may_omit_at(100));
  EXPECT_FALSE(may_omit_at(109));
  EXPECT_TRUE(may_omit_at(110));
}

}  // namespace
}  // namespace regatta
