#include "engine/agent/agent.h"

#include "common/base/time.h"
#include "tests/support.h"

namespace regatta {
namespace {

// A worker whose id the lighthouse says is taken. The heartbeat timeout is 2 s.
class TakenId : public testing::Test {
 protected:
  TakenId() {
    v1::AttendResponse response;
    *response.mutable_heartbeat_timeout() = ToProto(absl::Seconds(2));
    agent.Follow(response);
  }

  bool GivesUp(int heard_at, int now) {
    return !agent
                .CheckStanding(absl::AlreadyExistsError("taken"), absl::FromUnixMillis(heard_at),
                               absl::OkStatus(), absl::FromUnixMillis(now))
                .ok();
  }

  // The time at which it does, under refusals from `start` on.
  int GivesUpAt(int start) {
    while (start < 100000 && !GivesUp(start, start)) start += 100;
    return start;
  }

  Agent agent{{}, {}};
};

TEST_F(TakenId, ItGivesUpOnceItsPredecessorWouldHaveTimedOut) { EXPECT_EQ(GivesUpAt(0), 3100); }

TEST_F(TakenId, TimeInWhichTheLighthouseHasNotAnsweredDoesNotCount) {
  EXPECT_FALSE(GivesUp(0, 0));
  EXPECT_FALSE(GivesUp(0, 4000));
  EXPECT_EQ(GivesUpAt(4000), 7100);
}

}  // namespace
}  // namespace regatta
