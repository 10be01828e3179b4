#include "coordinator/core/fixed_stage.h"

#include "tests/support.h"

namespace regatta {
namespace {

TEST(FixedStage, AShardThatQueuedHasTheWholeDeadlineOnceItIsHandedOut) {
  Crew crew(1, std::nullopt);
  crew.Seat(0, v1::WorkerInfo(), "CPU");
  Member& member = crew.members().at(0);
  member.data.emplace();
  FixedStage stage({{{}, 0}, {{}, 1}},
                   {.quota = 2, .needed = 1, .deadline = absl::Seconds(10), .in_turn = true});
  const auto may_omit_at = [&](double seconds) {
    stage.Deal(crew, [](Member& given, const v1::Task& task) { given.task = task; }, At(seconds));
    return stage.MayOmitRest(crew, absl::Seconds(seconds));
  };
  EXPECT_FALSE(may_omit_at(0));
  ASSERT_OK(stage.Complete(member, {}));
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
