// Stories that the seeded simulation reaches seldom or does not judge.
#include "lighthouse/meshes.h"
#include "tests/lighthouse/response.h"
#include "tests/support.h"

namespace regatta {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class MeshTest : public testing::Test {
 protected:
  struct Client {
    Meshes::Stream stream;
    v1::ReplicateRequest request;
  };

  void Claim(const std::string& id) {
    v1::Member member;
    member.set_id(id);
    member.set_incarnation(1);
    member.mutable_claim()->set_job_id("job");
    member.mutable_claim()->set_generation(1);
    member.mutable_claim()->set_min_members(2);
    ASSERT_OK(membership.Heartbeat(member, 1, At(0)));
    meshes.FollowMembership(At(0));
  }

  void Join(const std::string& id, const std::string& host = "10.0.0.1") {
    Claim(id);
    Client& client = clients[id] = {{QuorumName("job", ""), Term(), id, ++streams}, {}};
    client.request.set_job_id("job");
    client.request.set_term(Term());
    client.request.set_keep_deals(true);
    client.request.mutable_replica()->set_worker(id);
    client.request.mutable_replica()->set_incarnation(1);
    client.request.mutable_replica()->set_address(host + ":1");
    Send(id);
  }

  // With a first commit behind them.
  void Start(const std::vector<std::string>& ids) {
    for (const std::string& id : ids) Claim(id);
    for (const std::string& id : ids) Join(id);
    for (const std::string& id : ids) Vote(id);
  }

  void Send(const std::string& id) {
    ASSERT_OK(meshes.Hear(clients[id].stream, clients[id].request, At(0)));
  }

  void Vote(const std::string& id, uint32_t digest = 0) {
    Cast(id).mutable_contribution()->set_digest(digest);
    Send(id);
  }

  void Accuse(const std::string& id, const std::vector<std::string>& others) {
    Cast(id).mutable_unreachable()->Assign(others.begin(), others.end());
    Send(id);
  }

  v1::Vote& Cast(const std::string& id) {
    const v1::Attempt attempt = To(id).attempt();
    *clients[id].request.mutable_version() = attempt.version();
    v1::Vote& vote = *clients[id].request.mutable_vote() = {};
    vote.set_attempt(attempt.number());
    return vote;
  }

  void Kill(const std::string& id) {
    meshes.Disconnect(clients[id].stream, At(0));
    membership.Disconnect(id, 1, At(0));
    meshes.FollowMembership(At(0));
  }

  v1::ReplicateResponse To(const std::string& id) {
    return ResponseTo(meshes, clients[id].stream, membership.timeout());
  }
  uint64_t Term() { return membership.FindQuorum(QuorumName("job", ""))->term; }

  // "c<a" for one that heals from a.
  std::vector<std::string> Line(const std::string& id) {
    const v1::Attempt attempt = To(id).attempt();
    std::vector<std::string> line;
    for (const v1::Participant& each : attempt.participants()) {
      line.push_back(each.replica().worker());
      if (!each.has_from_rank()) continue;
      line.back() += "<" + attempt.participants(each.from_rank()).replica().worker();
    }
    return line;
  }

  Membership membership{7, absl::Seconds(5), At(0)};
  Meshes meshes{membership};
  std::map<std::string, Client> clients;
  uint64_t streams = 0;
};

TEST_F(MeshTest, AReplicaWhoseSlotHasGoneToAnotherTakesNoPart) {
  Start({"a", "b"});
  clients["b"].request.mutable_replica()->set_slot(1);
  Send("b");
  Join("c");
  clients["c"].request.mutable_replica()->set_task(2);
  Send("c");
  meshes.FollowMembership(At(0));
  Vote("a");
  Vote("b");
  EXPECT_FALSE(To("a").has_attempt());
  Kill("a");
  EXPECT_THAT(Line("b"), ElementsAre("c<b", "b"));
}

TEST_F(MeshTest, AWorkerWithoutTheJobsKeyTouchesNeitherItsQuorumNorItsStore) {
  Start({"a", "b"});
  const v1::Attempt before = To("a").attempt();
  v1::Member intruder;
  intruder.set_id("c");
  intruder.set_incarnation(1);
  intruder.mutable_claim()->set_job_id("job");
  intruder.mutable_claim()->set_generation(99);
  intruder.mutable_claim()->set_key("a guess");
  ASSERT_OK(membership.Heartbeat(intruder, 1, At(0)));
  meshes.FollowMembership(At(0));
  EXPECT_EQ(To("a").attempt().number(), before.number());
  EXPECT_EQ(membership.FindQuorum(QuorumName("job", ""))->members.size(), 2);

  v1::ShareRequest share;
  share.set_job_id("job");
  share.set_term(Term());
  share.set_group(before.group());
  ASSERT_OK(meshes.Share(share).status());
  share.set_quorum_key("a guess");
  EXPECT_TRUE(absl::IsAborted(meshes.Share(share).status()));
}

TEST_F(MeshTest, JoinersWaitForTheNextCommitAndSpreadOverTheSources) {
  Start({"a", "b"});
  const uint64_t group = To("a").attempt().group();
  for (const char* id : {"a", "b"}) Vote(id);
  EXPECT_EQ(To("a").attempt().group(), group);
  for (const char* id : {"c", "d"}) Join(id);
  EXPECT_FALSE(To("c").has_attempt());
  for (const char* id : {"a", "b"}) Vote(id);
  EXPECT_THAT(Line("c"), testing::AnyOf(ElementsAre("a", "b", "c<a", "d<b"),
                                        ElementsAre("a", "b", "c<b", "d<a")));
  EXPECT_GT(To("a").attempt().group(), group);
}

TEST_F(MeshTest, AJoinerThatDiesBeforeItsFirstQuorumIsNeverCounted) {
  Start({"a", "b"});
  Join("c");
  Kill("c");
  for (const char* id : {"a", "b"}) Vote(id);
  EXPECT_THAT(Line("a"), ElementsAre("a", "b"));
  EXPECT_EQ(meshes.all().at(QuorumName("job", "")).aborts(), 0);
}

TEST_F(MeshTest, ALargeMeshAbortsOnceForAllThatDieWithinATick) {
  std::vector<std::string> ids(100);
  for (size_t i = 0; i < ids.size(); ++i) Claim(ids[i] = std::to_string(i));
  for (const std::string& id : ids) Join(id);
  meshes.Tick(At(0));
  for (const std::string& id : ids) Vote(id);
  for (size_t i = 80; i < ids.size(); ++i) Kill(ids[i]);
  meshes.Tick(At(0));
  EXPECT_EQ(Line("0").size(), 80);
  EXPECT_EQ(meshes.all().at(QuorumName("job", "")).commits(), 1);
  EXPECT_EQ(meshes.all().at(QuorumName("job", "")).aborts(), 1);
}

TEST_F(MeshTest, TheSurvivorsKeepTheirDealWhileThereAreEnoughOfThem) {
  Start({"a", "b", "c"});
  const uint64_t deal = To("a").attempt().deal();
  Kill("b");
  EXPECT_THAT(Line("a"), ElementsAre("a", "c"));
  EXPECT_EQ(To("a").attempt().deal(), deal);
  EXPECT_THAT(To("a").attempt().dealt(), ElementsAre("a", "b", "c"));
  Kill("c");
  EXPECT_FALSE(To("a").has_attempt());
  Join("b");
  EXPECT_THAT(Line("a"), ElementsAre("a", "b<a"));
  EXPECT_GT(To("a").attempt().deal(), deal);
}

TEST_F(MeshTest, AReplicaThatMissedItsVerdictGetsItOnReconnecting) {
  Start({"a", "b"});
  meshes.Disconnect(clients["b"].stream, At(0));
  clients["b"].stream.number = ++streams;
  Send("b");
  EXPECT_EQ(To("b").verdict().attempt(), clients["b"].request.vote().attempt());
  EXPECT_THAT(Line("b"), ElementsAre("a", "b"));
}

TEST_F(MeshTest, AReplicaWithAnotherDigestHealsBeforeAnythingCommits) {
  Start({"a", "b"});
  Vote("a", 1);
  Vote("b", 2);
  EXPECT_FALSE(To("a").has_verdict());
  EXPECT_THAT(Line("a"), ElementsAre("a", "b<a"));
  for (const char* id : {"a", "b"}) Vote(id, 1);
  EXPECT_EQ(To("b").verdict().version().commits(), 2);
}

TEST_F(MeshTest, WithoutTheLatestVersionTheTermEnds) {
  Start({"a", "b"});
  const uint64_t term = Term();
  Join("c");
  for (const char* id : {"a", "b"}) Kill(id);
  EXPECT_EQ(Term(), term);
  Join("d");
  EXPECT_NE(Term(), term);
  EXPECT_TRUE(To("c").over());
  EXPECT_TRUE(absl::IsAborted(meshes.Hear(clients["c"].stream, clients["c"].request, At(0))));
}

TEST_F(MeshTest, TheReplicaToBlameForAPartitionIsNamed) {
  Start({"a", "b", "c", "d"});
  Accuse("a", {"c"});
  EXPECT_THAT(To("c").expelled(), HasSubstr("its peer a cannot reach it at 10.0.0.1:1"));
  Accuse("d", {"a", "b"});
  EXPECT_THAT(To("d").expelled(), HasSubstr("it cannot reach its peers"));
  EXPECT_THAT(Line("a"), ElementsAre("a", "b"));
  Join("e", "127.0.0.1");
  for (const char* id : {"a", "b"}) Vote(id);
  Accuse("a", {"b", "e"});
  EXPECT_THAT(To("e").expelled(), HasSubstr("--advertise"));
  EXPECT_THAT(Line("a"), ElementsAre("a", "b"));
}

TEST_F(MeshTest, AJoinerThatReachesNobodyOrIsSupersededDisplacesNobody) {
  Start({"a", "b"});
  for (const char* id : {"c", "d"}) Join(id);
  for (const char* id : {"a", "b"}) Vote(id);
  v1::Vote& vote = *clients["c"].request.mutable_vote();
  vote.set_attempt(To("c").attempt().number());
  for (const char* id : {"a", "b"}) vote.add_unreachable(id);
  Send("c");
  EXPECT_THAT(To("c").expelled(), HasSubstr("it cannot reach its peers, such as a"));

  const uint64_t attempt = To("a").attempt().number();
  Client old = clients["a"];
  old.stream.number = ++streams;
  old.request.mutable_replica()->set_incarnation(2);
  EXPECT_TRUE(FailsWith(meshes.Hear(old.stream, old.request, At(0)), "another incarnation"));
  EXPECT_EQ(To("a").attempt().number(), attempt);
}

TEST_F(MeshTest, AGroupsStoreIsItsOwnAndBounded) {
  Start({"a", "b", "c"});
  v1::ShareRequest request;
  request.set_job_id("job");
  request.set_term(Term());
  request.set_group(To("a").attempt().group());
  request.set_value(std::string(1 << 17, 'x'));
  EXPECT_TRUE(FailsWith(meshes.Share(request), "64 KiB"));
  request.set_value("address");
  ASSERT_OK(meshes.Share(request).status());
  request.clear_value();
  EXPECT_EQ(meshes.Share(request)->value(), "address");
  Kill("c");
  EXPECT_TRUE(absl::IsAborted(meshes.Share(request).status()));
  request.set_group(To("a").attempt().group());
  EXPECT_FALSE(meshes.Share(request)->has_value());
}

}  // namespace
}  // namespace regatta
