#include "coordinator/core/roster.h"

#include "tests/support.h"

namespace regatta {
namespace {

TEST(Roster, TheEndOfAnEarlierBarDoesNotLiftALastingOne) {
  Roster roster(Plan(JobWith({"strategy={\"ddp\": {}}", "workers.count=2", "workers.min=1"})),
                std::nullopt);
  v1::WorkerInfo worker;
  for (const uint32_t slot : {0, 1}) {
    worker.set_incarnation(slot + 1);
    roster.Seat(slot, worker, "CPU");
  }
  Member& member = roster.members().at(1);
  for (int i = 0; i < Roster::kMaxTries; ++i) roster.Strike(member, "lost", false, true);
  roster.EndWaits(At(0));
  ASSERT_TRUE(roster.has_passing_bars());
  roster.Pardon();
  roster.Bar(member, "has other data");
  roster.EndWaits(At(3600));
  EXPECT_TRUE(roster.demand().barred.contains(2));
}

}  // namespace
}  // namespace regatta
