#include "coordinator/core/balanced_group.h"

#include <map>
#include <numeric>

#include "tests/support.h"

namespace regatta {
namespace {

// Workers that train at given speeds, in simulated time.
class BalancedTest : public testing::Test {
 protected:
  BalancedTest() {
    for (uint32_t slot = 0; slot < 4; ++slot) {
      v1::WorkerInfo worker;
      worker.set_id(absl::StrCat("w", slot));
      worker.set_incarnation(slot + 1);
      roster.Seat(slot, worker, "CPU");
      roster.members()[slot].data.emplace();
    }
  }

  // Gives the share of the summed speeds that the round reached.
  double RunRound(const std::vector<double>& speeds, uint64_t samples = 60000) {
    v1::SampleRange range;
    range.set_end(samples);
    BalancedGroup group({}, range, 128);
    const double start = now;
    std::multimap<double, uint32_t> asking;
    std::map<uint32_t, uint32_t> sequences;
    trained.assign(4, 0);
    group.Deal(
        roster, [&](Member& member, const v1::Task&) { asking.emplace(now, member.slot); },
        At(now));
    while (!asking.empty()) {
      const auto [time, slot] = *asking.begin();
      asking.erase(asking.begin());
      now = time;
      const Member& member = roster.members()[slot];
      const v1::SampleRange lease =
          group.Lease(roster, member, sequences[slot]++, At(now))->range();
      const uint64_t size = lease.end() - lease.begin();
      trained[slot] += size;
      if (size > 0) {
        asking.emplace(now + static_cast<double>(size) / speeds[slot], slot);
      } else {
        Outcome outcome;
        outcome.result.set_samples(trained[slot]);
        EXPECT_EQ(group.Complete(member, outcome), absl::OkStatus());
      }
    }
    EXPECT_TRUE(group.Whole());
    EXPECT_EQ(std::reduce(trained.begin(), trained.end()), samples);
    return static_cast<double>(samples) / (now - start) / std::reduce(speeds.begin(), speeds.end());
  }

  Roster roster{Plan(JobWith({"workers.count=4"})), std::nullopt};
  double now = 0;
  std::vector<uint64_t> trained;
};

TEST_F(BalancedTest, ReachesTheSumOfTheSpeedsInTheFirstRoundAndAfterTheyChange) {
  EXPECT_GT(RunRound({200, 400, 1000, 2000}), 0.98);
  EXPECT_NEAR(trained[3], 60000 * 2000 / 3600.0, 600);
  EXPECT_GT(RunRound({2000, 1000, 400, 200}), 0.98);
  EXPECT_NEAR(trained[0], 60000 * 2000 / 3600.0, 600);
}

TEST_F(BalancedTest, AWorkerTooSlowToHelpSitsOutAndIsTriedAgainLater) {
  const std::vector<double> speeds = {100, 50000, 50000, 50000};
  RunRound(speeds, 30000);
  EXPECT_GT(RunRound(speeds, 30000), 0.98);
  EXPECT_EQ(trained[0], 0);
  now += 60;
  RunRound(speeds, 30000);
  EXPECT_EQ(trained[0], 128);
}

}  // namespace
}  // namespace regatta
