// Real replicas, Gloo and a lighthouse in one process, with a model that no job file can ask for.
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>

#include <atomic>
#include <list>

#include "absl/time/clock.h"
#include "common/rpc/listeners.h"
#include "engine/agent/heartbeat.h"
#include "engine/fixed/fixed_quorum.h"
#include "engine/mesh/lighthouse_quorum.h"
#include "engine/mesh/probe_port.h"
#include "lighthouse/service.h"
#include "tests/support.h"
#include "worker/native/collectives/lent_group.h"
#include "worker/native/data/sources.h"
#include "worker/native/strategies/native_replica.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

constexpr int64_t kWidth = 4;

// One weight for two layers, BatchNorm between them, and a bf16 buffer.
class Odd final : public Model {
 public:
  explicit Odd(const ModelContext& context) : Model(context) {
    const at::Tensor weight = AddParameter("embed.weight", {kWidth, kWidth}, {}, {"head.weight"});
    weight.detach().normal_();
    const at::Tensor mean = AddBuffer("norm.running_mean", at::full({kWidth}, 0.0));
    const at::Tensor variance = AddBuffer("norm.running_var", at::full({kWidth}, 1.0));
    const at::Tensor batches = AddBuffer("norm.num_batches_tracked", at::full({}, 0, at::kLong));
    AddBuffer("table", at::randn({5}).to(at::kBFloat16));
    const size_t block = EndBlock();
    // The variance falls far below its start of 1, which an outer step would overshoot.
    AddStage({{block}, [=](const at::Tensor& x, Mode) { return at::linear(x, weight).mul(1e-2); }});
    AddStage({{block}, [=](const at::Tensor& x, Mode mode) {
                const bool training = mode != Mode::kEvaluate;
                if (training) batches.add_(1);
                return at::linear(
                    at::batch_norm(x, {}, {}, mean, variance, training, 0.9, 1e-5, false), weight);
              }});
  }
};

// Keeps the latest checkpoint that any replica gives it.
class Shelf final : public Archive {
 public:
  absl::StatusOr<TensorSource> Fetch() override { return TensorsOf(BundleOf(start)); }
  void Report(const v1::MeshProgress& /*progress*/) override {}
  absl::Status Amend(const internal::TrackerState& /*state*/) override { return absl::OkStatus(); }
  absl::Status Store(const internal::TrackerState& state, TensorSource stored) override {
    const Lock lock(mu_);
    round_ = state.progress().round();
    tensors = AllocateOnHost(stored.layout);
    return LoadState(BundleOf(std::move(stored)), tensors);
  }
  Path spool() const override { return {}; }
  ArchiveStanding standing() const override {
    const Lock lock(mu_);
    return {.offered_round = round_};
  }

  State start;
  State tensors;

 private:
  mutable Mutex mu_;
  uint64_t round_ = 0;
};

bool Eventually(const std::function<bool()>& holds) {
  for (int i = 0; i < 6000 && !holds(); ++i) absl::SleepFor(absl::Milliseconds(10));
  return holds();
}

class MeshInProcess : public testing::Test {
 protected:
  struct Node {
    v1::Assignment assignment;
    std::unique_ptr<Learner> learner;
    std::unique_ptr<NativeReplica> replica;
    std::unique_ptr<ProgressTracker> held;
    std::unique_ptr<Heartbeat> heartbeat;
    std::atomic<bool> stop = false;
    std::atomic<bool> evaluated = false;
    std::jthread thread;
  };

  MeshInProcess() { PrepareRuntime(1); }
  ~MeshInProcess() override {
    for (Node& node : nodes) Stop(node);
    for (Node& node : nodes) node.replica->UseGroup(nullptr);
    EXPECT_TRUE(Eventually([] { return Group::Running() == 0; }));
    lighthouse.Stop();
  }

  void Define(std::vector<std::string> settings) {
    settings.insert(settings.end(), {"data.synthetic.shape=[4]", "data.synthetic.classes=4",
                                     "batch_size=20", "workers.count=2"});
    job = JobWith(settings);
    data = LoadDataset(job, {}).value();
  }

  // Each starts with other random values than the rest.
  Node& Add() {
    Node& node = nodes.emplace_back();
    const v1::DataSummary summary = Summarize(data);
    node.learner =
        std::make_unique<Learner>(job, v1::Column(), Execution(),
                                  std::make_unique<Odd>(ModelContext{job, summary, at::kCPU}));
    node.replica = std::make_unique<NativeReplica>(Plan(job), *node.learner, data);
    node.replica->Prepare(nodes.size() - 1,
                          {.on_batch = [&node](double /*progress*/, absl::Duration rest) {
                            return Tick(node, rest);
                          }});
    if (nodes.size() == 1) shelf.start = CopyToHost(node.replica->strategy().Committed());
    node.assignment.set_job_id("job");
    node.assignment.set_slot(nodes.size() - 1);
    *node.assignment.mutable_job() = job;
    *node.assignment.mutable_data() = summary;
    v1::Member member;
    member.set_id(absl::StrCat("w", node.assignment.slot()));
    member.set_incarnation(1);
    member.mutable_claim()->set_job_id("job");
    member.mutable_claim()->set_generation(1);
    member.mutable_claim()->set_min_members(2);
    node.heartbeat = std::make_unique<Heartbeat>(address, member);
    EXPECT_TRUE(Eventually([&] { return node.heartbeat->standing().ok(); }));
    return node;
  }

  uint64_t Term() const {
    const auto stub = v1::LighthouseService::NewStub(Dial(address));
    grpc::ClientContext context;
    v1::WatchViewResponse response;
    const auto reader = stub->WatchView(&context, {});
    reader->Read(&response);
    context.TryCancel();
    reader->Finish();
    return response.view().quorums(0).term();
  }

  static absl::Status Tick(const Node& node, absl::Duration rest) {
    absl::SleepFor(rest);
    return node.stop ? absl::AbortedError("stopped") : absl::OkStatus();
  }

  MeshSession::Surroundings Around(Node& node, Quorum& quorum) {
    return {.quorum = quorum,
            .archive = shelf,
            .replicable = *node.replica,
            .tick = [&node](absl::Duration rest) { return Tick(node, rest); },
            .enter =
                [&node](std::string_view phase) {
                  if (phase == "evaluating") node.evaluated = true;
                }};
  }

  LighthouseQuorum::Options QuorumOptions() const {
    return {.lighthouse = address,
            .host = port->address().host,
            .patience = absl::Minutes(2),
            .draining = [] { return false; },
            .pausing = [] { return false; }};
  }

  void Run(Node& node) {
    node.assignment.mutable_task()->mutable_replicate()->set_term(Term());
    node.thread = std::jthread([&] {
      LighthouseQuorum quorum(QuorumOptions());
      MeshSession session(
          Replica::OrdersOf(node.assignment, absl::StrCat("w", node.assignment.slot()),
                            /*incarnation=*/1, port->address().ToString()),
          node.held, Around(node, quorum));
      const absl::Status end = session.Run();
      EXPECT_TRUE(absl::IsAborted(end)) << end;
    });
  }

  static void Stop(Node& node) {
    node.stop = true;
    node.thread = {};
  }

  // Two replicas train, and a third heals from them at the end.
  void TrainAndHeal(uint64_t rounds) {
    for (int i = 0; i < 2; ++i) Add();
    for (Node& node : nodes) Run(node);
    ASSERT_TRUE(Eventually([&] { return shelf.standing().offered_round == rounds; }));
    Node& late = Add();
    Run(late);
    ASSERT_TRUE(Eventually([&] { return late.evaluated.load(); }));
    for (Node& node : nodes) Stop(node);
  }

  // For two nodes that do not run.
  std::vector<std::shared_ptr<Group>> FormGroups() {
    for (int rank = 0; rank < 2; ++rank) {
      v1::ReplicateRequest request;
      request.set_job_id("job");
      request.set_term(Term());
      request.mutable_replica()->set_worker(absl::StrCat("w", rank));
      request.mutable_replica()->set_incarnation(1);
      EXPECT_EQ(quorums.emplace_back(QuorumOptions()).Send(request), absl::OkStatus());
    }
    std::vector<std::shared_ptr<Group>> groups;
    for (int rank = 0; LighthouseQuorum& quorum : quorums) {
      const auto latest = [&] { return quorum.Await(nullptr, absl::ZeroDuration()); };
      EXPECT_TRUE(Eventually([&] { return latest()->has_attempt(); }));
      const Seat seat = quorum.SeatIn(latest()->attempt(), rank++).value();
      groups.push_back(std::make_shared<Group>(
          GroupOptions{seat.rank, seat.size, seat.host, absl::Minutes(2), seat.rendezvous},
          absl::OkStatus));
    }
    return groups;
  }

  v1::JobSpec job;
  Dataset data;
  LighthouseService lighthouse{absl::Seconds(30)};
  std::unique_ptr<Listeners> listeners = Listeners::Start({}, lighthouse.services(), {}).value();
  std::string address = listeners->LocalAddress();
  std::unique_ptr<ProbePort> port = ProbePort::Open("127.0.0.1", "").value();
  Shelf shelf;
  std::list<Node> nodes;
  std::list<LighthouseQuorum> quorums;
};

class OddModel : public MeshInProcess, public testing::WithParamInterface<const char*> {};

TEST_P(OddModel, BuffersAndTiedWeightsSurviveSyncHealingAndCheckpoints) {
  Define({GetParam()});
  TrainAndHeal(6);
  const State& stored = shelf.tensors;
  for (Node& node : nodes) {
    for (size_t i = 0; i < node.learner->model_state().size(); ++i) {
      EXPECT_TRUE(node.learner->model_state()[i].value.equal(stored[i].value)) << stored[i].name;
    }
  }
  EXPECT_THAT(LayoutOf(stored)[0].aliases, testing::ElementsAre("head.weight"));
  EXPECT_FALSE(stored[0].value.equal(shelf.start[0].value));
  EXPECT_GT(stored[2].value.min().item<float>(), 0);
  EXPECT_LT(stored[2].value.max().item<float>(), 0.1);
  EXPECT_EQ(LayoutOf(stored)[3].Describe(), "I64[]");
  EXPECT_EQ(stored[3].value.item<int64_t>(), job.strategy().has_ddp() ? 6 : 12);
  EXPECT_EQ(LayoutOf(stored)[4].Bytes(), 10);
  EXPECT_TRUE(stored[4].value.equal(shelf.start[4].value));
}

INSTANTIATE_TEST_SUITE_P(Mesh, OddModel,
                         testing::Values("strategy.ddp.steps=6",
                                         R"(strategy.local_sgd={"rounds": 6, "sync_every": 2})",
                                         R"(strategy.diloco={"rounds": 6, "sync_every": 2})"));

TEST_F(MeshInProcess, ATiedWeightGetsOneOuterStep) {
  Define({"strategy.diloco.sync_every=2",
          R"(strategy.diloco.outer_optimizer.sgd={"momentum": 0.5, "nesterov": false})"});
  TrainAndHeal(1);
  const State& stored = shelf.tensors;
  ASSERT_EQ(stored[5].name, "outer/momentum_buffer/embed.weight");
  EXPECT_EQ(stored[6].role, v1::TENSOR_ROLE_INNER_STATE);
  EXPECT_TRUE(stored[0].value.allclose(shelf.start[0].value.sub(stored[5].value, 0.7), 0, 1e-6));
}

TEST_F(MeshInProcess, ADdpReplicaThatHasDriftedHealsAtTheNextCheckpoint) {
  Define({"strategy.ddp.steps=6"});
  for (int i = 0; i < 2; ++i) {
    Node& node = Add();
    node.replica->UseGroup(std::make_shared<Group>(GroupOptions{}, absl::OkStatus));
    ASSERT_OK(node.replica->Load(shelf.Fetch().value()));
    node.held =
        std::make_unique<ProgressTracker>(Plan(job), Summarize(data), internal::TrackerState());
  }
  nodes.back().learner->parameters()[0].detach().add_(1e-6);
  for (Node& node : nodes) Run(node);
  ASSERT_TRUE(Eventually([&] { return shelf.standing().offered_round == 6; }));
  for (Node& node : nodes) Stop(node);
  EXPECT_TRUE(nodes.back().learner->parameters()[0].equal(shelf.tensors[0].value));
}

TEST_F(MeshInProcess, ALaunchedRankThatHasDriftedTakesTheFirstOnesState) {
  Define({"strategy.ddp.steps=6"});
  for (int i = 0; i < 2; ++i) Add();
  const std::vector<std::shared_ptr<Group>> groups = FormGroups();
  const auto run = [&](Node& node, const std::shared_ptr<Group>& group) {
    node.replica->UseGroup(group);
    LentGroup lent(*group);
    FixedQuorum quorum(lent, {}, {.stop = [] { return false; }, .may_drop = [] { return false; }});
    Replica::Orders orders{Plan(job), Summarize(data), {}, {}, /*fixed_ranks=*/true};
    orders.identity.mutable_replica()->set_worker(FixedQuorum::NameOf(group->rank()));
    MeshSession session(std::move(orders), node.held, Around(node, quorum));
    for (int step = 0; session.Begin().value(); ++step) {
      ASSERT_LT(step, 20);
      if (step == 0) node.learner->parameters()[0].detach().add_(1e-6 * group->rank());
      if (const absl::Status stepped = node.replica->Step(session); !stepped.ok()) {
        ASSERT_OK(session.Abort(stepped));
      }
    }
    EXPECT_TRUE(session.tracker().done());
  };
  std::thread second([&] { run(nodes.back(), groups.back()); });
  run(nodes.front(), groups.front());
  second.join();
  EXPECT_EQ(nodes.front().replica->Digest(), nodes.back().replica->Digest());
}

TEST_F(MeshInProcess, ATensorOfOver2GiBIsSummedIntact) {
  Define({"strategy.ddp={}"});
  for (int i = 0; i < 2; ++i) Add();
  constexpr int64_t kValues = (int64_t{1} << 29) + 3;
  std::vector<at::Tensor> values = {at::full({kValues}, 1.0), at::full({kValues}, 2.0)};
  values[0][-1] = 40;
  const std::vector<std::shared_ptr<Group>> groups = FormGroups();
  for (int rank = 0; const auto& group : groups) group->AllReduce(values[rank++]);
  for (const auto& group : groups) ASSERT_OK(group->Await());
  EXPECT_EQ(groups.front()->TakeBytesSent(), 4 * kValues);
  EXPECT_EQ(values[1].eq(3).count_nonzero().item<int64_t>(), kValues - 1);
  EXPECT_EQ(values[1][-1].item<float>(), 42);
}

}  // namespace
}  // namespace regatta
