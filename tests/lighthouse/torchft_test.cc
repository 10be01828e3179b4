#include "absl/strings/str_join.h"
#include "lighthouse/torchft_quorums.h"
#include "tests/support.h"

namespace regatta {
namespace {

class TorchftTest : public testing::Test {
 protected:
  void Ask(const std::string& id, bool shrink_only = false, int failures = 0) {
    torchft::Member member;
    member.set_replica_id(id);
    member.set_shrink_only(shrink_only);
    member.set_commit_failures(failures);
    ASSERT_OK(quorums.Ask(member, ++calls, At(now)));
  }

  // "101: a b", or empty.
  std::string Decide() {
    const std::optional<TorchftQuorums::Issued> issued = quorums.Decide(At(now));
    if (!issued) return "";
    std::string text = absl::StrCat(issued->quorum.quorum_id(), ":");
    for (const auto& member : issued->quorum.participants()) text += " " + member.replica_id();
    return text;
  }

  // Gives the first quorum within that time.
  std::string Pass(int seconds, const std::vector<std::string>& beating) {
    for (int i = 0; i < seconds; ++i) {
      ++now;
      for (const std::string& id : beating) EXPECT_TRUE(quorums.Heartbeat(id, At(now)).ok());
      if (std::string quorum = Decide(); !quorum.empty()) return quorum;
    }
    return "";
  }

  TorchftQuorums quorums{
      {.min = 2, .join_timeout = absl::Seconds(20), .needs_majority = true}, absl::Seconds(5), 100};
  uint64_t calls = 0;
  int now = 0;
};

TEST_F(TorchftTest, TheIdRisesWithTheListOrAFailedCommit) {
  Ask("b");
  EXPECT_EQ(Decide(), "");
  EXPECT_EQ(quorums.Explain(), "1 of 1 live replica asked, and --min_replicas is 2");
  Ask("a");
  EXPECT_EQ(Decide(), "101: a b");
  Pass(1, {"straggler"});
  for (const char* id : {"a", "b"}) Ask(id);
  EXPECT_EQ(Decide(), "101: a b");
  Ask("a", false, 1);
  Ask("b");
  EXPECT_EQ(Decide(), "102: a b");
  for (const char* id : {"c", "a", "b"}) Ask(id);
  EXPECT_EQ(Decide(), "103: a b c");
}

TEST_F(TorchftTest, AStragglerGetsTheJoinTimeoutAndTheDeadTheHeartbeatTimeout) {
  for (const char* id : {"a", "b"}) Ask(id);
  ASSERT_OK(quorums.Heartbeat("c", At(0)));
  EXPECT_EQ(Pass(19, {"a", "b", "c"}), "");
  EXPECT_EQ(Pass(1, {"a", "b", "c"}), "101: a b");
  for (const char* id : {"a", "c"}) Ask(id);
  EXPECT_EQ(Pass(4, {"a", "c"}), "");
  EXPECT_EQ(Pass(1, {"a", "c"}), "102: a c");
  EXPECT_EQ(quorums.alive(), 2);
}

TEST_F(TorchftTest, HalfIsNoMajority) {
  for (const char* id : {"a", "b"}) Ask(id);
  EXPECT_EQ(Pass(60, {"a", "b", "c", "d"}), "");
  EXPECT_THAT(quorums.Explain(), testing::HasSubstr("no majority"));
}

TEST_F(TorchftTest, ShrinkOnlyLeavesNewcomersWaitingAndNeverGoesBelowMin) {
  for (const char* id : {"a", "b"}) Ask(id);
  EXPECT_EQ(Decide(), "101: a b");
  Ask("c");
  for (const char* id : {"a", "b"}) Ask(id, true);
  EXPECT_EQ(Decide(), "101: a b");
  Ask("a", true);
  EXPECT_EQ(Pass(60, {"a", "c"}), "");
  Ask("a");
  EXPECT_EQ(Decide(), "102: a c");
}

TEST_F(TorchftTest, ACallThatWasGivenUpIsNotCounted) {
  Ask("a");
  quorums.Withdraw("a", calls);
  Ask("b");
  EXPECT_EQ(Decide(), "");
  EXPECT_TRUE(FailsWith(quorums.Heartbeat(std::string(2000, 'x'), At(0)), "1,024 bytes"));
}

}  // namespace
}  // namespace regatta
