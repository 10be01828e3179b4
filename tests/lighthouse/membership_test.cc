#include "lighthouse/membership.h"

#include "tests/support.h"

namespace regatta {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class MembershipTest : public testing::Test {
 protected:
  absl::Status Beat(const std::string& id, uint64_t incarnation, uint64_t stream,
                    uint64_t generation = 0) {
    v1::Member member;
    member.set_id(id);
    member.set_incarnation(incarnation);
    if (generation > 0) member.mutable_claim()->set_job_id("job");
    member.mutable_claim()->set_generation(generation);
    member.mutable_claim()->set_min_members(2);
    return membership.Heartbeat(member, stream, At(now));
  }

  void Pass(int seconds) {
    for (int i = 0; i < seconds; ++i) membership.Tick(At(++now));
  }

  std::vector<std::string> Alive() const {
    std::vector<std::string> ids;
    const v1::View view = membership.View();
    for (const v1::Member& member : view.members()) ids.push_back(member.id());
    return ids;
  }

  v1::Quorum Quorum() const { return membership.View().quorums(0); }

  double now = 0;
  Membership membership{1, absl::Seconds(5), At(0)};
};

TEST(HeartbeatPeriodTest, ACrowdBeatsLessOftenButStillFiveTimesInATimeout) {
  EXPECT_EQ(HeartbeatPeriod(absl::Milliseconds(500), 4), absl::Milliseconds(100));
  EXPECT_EQ(HeartbeatPeriod(absl::Seconds(60), 4), absl::Seconds(1));
  EXPECT_EQ(HeartbeatPeriod(absl::Seconds(60), 1000), absl::Seconds(10));
  EXPECT_EQ(HeartbeatPeriod(absl::Seconds(60), 10000), absl::Seconds(12));
  EXPECT_EQ(HeartbeatPeriod(kDefaultHeartbeatTimeout, 10000), absl::Seconds(1));
  EXPECT_EQ(HeartbeatPeriod(absl::Hours(1), 10000), absl::Seconds(15));
}

TEST_F(MembershipTest, ASilentMemberDiesAtTheTimeoutAndIsForgotten) {
  ASSERT_OK(Beat("a", 1, 1, 1));
  Pass(4);
  EXPECT_THAT(Alive(), ElementsAre("a"));
  EXPECT_FALSE(membership.View().settled());
  Pass(1);
  EXPECT_THAT(Alive(), IsEmpty());
  EXPECT_THAT(membership.View().quorums(), IsEmpty());
  EXPECT_TRUE(membership.View().settled());
}

TEST_F(MembershipTest, OnlyItsLatestConnectionClosingKillsAMember) {
  ASSERT_OK(Beat("a", 1, 1));
  ASSERT_OK(Beat("a", 1, 2));
  ASSERT_OK(Beat("a", 1, 1));
  membership.Disconnect("a", 1, At(now));
  EXPECT_THAT(Alive(), ElementsAre("a"));
  membership.Disconnect("a", 2, At(now));
  EXPECT_THAT(Alive(), IsEmpty());
}

TEST_F(MembershipTest, ALiveIdIsRefusedAndASupersededIncarnationChangesNothing) {
  ASSERT_OK(Beat("a", 1, 1));
  EXPECT_TRUE(absl::IsAlreadyExists(Beat("a", 2, 2)));
  Pass(5);
  ASSERT_OK(Beat("a", 2, 3));
  EXPECT_TRUE(absl::IsAlreadyExists(Beat("a", 1, 1)));
  membership.Disconnect("a", 1, At(now));
  EXPECT_EQ(membership.View().members(0).incarnation(), 2);
}

TEST_F(MembershipTest, AfterItsOwnPauseEveryoneGetsAFullTimeout) {
  ASSERT_OK(Beat("a", 1, 1));
  now = 60;
  membership.Disconnect("a", 1, At(now));
  Pass(4);
  EXPECT_THAT(Alive(), ElementsAre("a"));
  Pass(1);
  EXPECT_THAT(Alive(), IsEmpty());
}

TEST_F(MembershipTest, AQuorumFormsAtItsMinimumAndRefusesOlderGenerations) {
  ASSERT_OK(Beat("a", 1, 1, 1));
  EXPECT_FALSE(Quorum().formed());
  ASSERT_OK(Beat("b", 2, 2, 1));
  const v1::Quorum first = Quorum();
  EXPECT_TRUE(first.formed());
  ASSERT_OK(Beat("b", 2, 2, 1));
  EXPECT_EQ(Quorum().counter(), first.counter());

  ASSERT_OK(Beat("b", 2, 2, 2));
  ASSERT_OK(Beat("c", 3, 3, 1));
  EXPECT_EQ(Quorum().generation(), 2);
  EXPECT_GT(Quorum().counter(), first.counter());
  EXPECT_THAT(Quorum().members(), ElementsAre("b"));
}

}  // namespace
}  // namespace regatta
