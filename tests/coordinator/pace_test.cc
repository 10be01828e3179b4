#include "coordinator/core/pace.h"

#include <gtest/gtest.h>

namespace regatta {
namespace {

class PaceTest : public testing::Test {
 protected:
  void Reach(uint64_t round, double seconds) {
    round_ = round;
    pace.Observe({round, 100 * round}, absl::UnixEpoch() + absl::Seconds(seconds));
  }

  v1::JobStatus Status(double rounds_done = 0) const {
    v1::JobStatus status;
    status.set_round(round_);
    status.set_total_rounds(10);
    pace.Describe(rounds_done, status);
    return status;
  }

  internal::RunTimes times;
  Pace pace{times};

 private:
  uint64_t round_ = 0;
};

TEST_F(PaceTest, AFirstRoundIsJudgedByHowMuchOfItIsDone) {
  Reach(0, 0);
  Reach(0, 30);
  EXPECT_FALSE(Status().has_seconds_left());
  EXPECT_DOUBLE_EQ(Status(0.5).seconds_left(), 570);
}

TEST_F(PaceTest, TheTimeForLoadingDropsOutOfTheEstimate) {
  Reach(0, 0);
  Reach(1, 50);
  Reach(2, 52);
  Reach(2, 53);
  EXPECT_DOUBLE_EQ(Status().seconds_left(), 15);
  EXPECT_DOUBLE_EQ(Status().samples_per_second(), 50);
}

TEST_F(PaceTest, RoundsThatAreTrainedAgainAndTimeWithoutACoordinatorAreLost) {
  Reach(0, 0);
  for (const int round : {1, 2, 3}) Reach(round, 2 * round);
  pace.OnFailure(/*unseen=*/absl::Seconds(5));
  Reach(1, 7);
  for (const int round : {2, 3, 4, 5}) Reach(round, 5 + 2 * round);
  EXPECT_EQ(Status().failures(), 1);
  EXPECT_DOUBLE_EQ(Status().lost_seconds(), 10);
}

TEST_F(PaceTest, TimeInTheQueueIsNotCounted) {
  Reach(0, 0);
  Reach(1, 4);
  pace.Stop();
  Reach(1, 100);
  Reach(2, 103);
  EXPECT_EQ(pace.TimeUsed(), absl::Seconds(7));
}

}  // namespace
}  // namespace regatta
