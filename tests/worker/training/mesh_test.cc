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
#include "engine/mesh/lighthouse_link.h"
#include "engine/mesh/probe_port.h"
#include "lighthouse/service.h"
#include "tests/support.h"
#include "worker/native/data/sources.h"
#include "worker/native/strategies/fixed_mesh.h"
#include "worker/native/strategies/replica_manager.h"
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
  absl::StatusOr<Bundle> Fetch() override { return BundleOf(start); }
  void Report(const v1::MeshProgress& /*progress*/) override {}
  void Store(const internal::TrackerState& stored, Bundle bundle) override {
    const Lock lock(mu_);
    course = stored;
    tensors = AllocateOnHost(bundle.layout);
    EXPECT_TRUE(LoadState(bundle, tensors).ok());
  }
  Standing standing() const override {
    const Lock lock(mu_);
    return {.offered_round = course.progress().round()};
  }

  State start;
  State tensors;
  internal::TrackerState course;

 private:
  mutable Mutex mu_;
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
    std::unique_ptr<ReplicaState> state;
    std::unique_ptr<Heartbeat> heartbeat;
    std::atomic<bool> stop = false;
    std::atomic<bool> evaluated = false;
    std::jthread thread;
  };

  MeshInProcess() { PrepareRuntime(1); }
  ~MeshInProcess() override {
    for (Node& node : nodes) Stop(node);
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
    node.state = std::make_unique<ReplicaState>(job, summary, *node.learner);
    if (nodes.size() == 1) shelf.start = CopyToHost(node.state->strategy().Committed());
    node.assignment.set_job_id("job");
    node.assignment.set_slot(nodes.size() - 1);
    *node.assignment.mutable_job() = job;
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

  void Run(Node& node) {
    node.assignment.mutable_task()->mutable_replicate()->set_term(Term());
    node.thread = std::jthread([&] {
      const auto tick = [&](double, absl::Duration rest) {
        absl::SleepFor(rest);
        return node.stop ? absl::AbortedError("stopped") : absl::OkStatus();
      };
      const absl::Status end =
          RunReplica(*node.state, {.assignment = node.assignment,
                                   .worker = absl::StrCat("w", node.assignment.slot()),
                                   .incarnation = 1,
                                   .lighthouse = address,
                                   .beacon = beacon->address(),
                                   .data = data,
                                   .archive = shelf,
                                   .control = {.on_batch = tick},
                                   .enter =
                                       [&](std::string_view phase) {
                                         if (phase == "evaluating") node.evaluated = true;
                                       },
                                   .draining = [] { return false; }});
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
  std::list<Group> FormGroups() {
    for (int rank = 0; rank < 2; ++rank) {
      v1::ReplicateRequest request;
      request.set_job_id("job");
      request.set_term(Term());
      request.mutable_replica()->set_worker(absl::StrCat("w", rank));
      request.mutable_replica()->set_incarnation(1);
      links.emplace_back(address, request);
    }
    std::list<Group> groups;
    for (int rank = 0; const LighthouseLink& link : links) {
      EXPECT_TRUE(Eventually([&] { return link.Latest()->has_attempt(); }));
      groups.emplace_back(GroupOptions{rank++, 2, "127.0.0.1", absl::Minutes(2),
                                       link.RendezvousOf(link.Latest()->attempt().group())},
                          absl::OkStatus);
    }
    return groups;
  }

  v1::JobSpec job;
  Dataset data;
  LighthouseService lighthouse{absl::Seconds(30)};
  std::unique_ptr<Listeners> listeners = Listeners::Start({}, lighthouse.services(), {}).value();
  std::string address = listeners->LocalAddress();
  std::unique_ptr<ProbePort> beacon = ProbePort::Open("127.0.0.1", "").value();
  Shelf shelf;
  std::list<Node> nodes;
  std::list<LighthouseLink> links;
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
  Group alone({}, absl::OkStatus);
  for (int i = 0; i < 2; ++i) {
    Node& node = Add();
    ASSERT_OK(node.state->Load(BundleOf(shelf.start), {}, alone));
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
  std::list<Group> groups = FormGroups();
  const auto run = [&](Node& node, Group& group) {
    ASSERT_OK(node.state->Load(BundleOf(shelf.start), {}, group));
    node.learner->parameters()[0].detach().add_(1e-6 * group.rank());
    FixedMesh mesh(job, data, *node.state, group, 1);
    for (int i = 0; i < 20 && (!node.state->course()->finished() ||
                               node.state->course()->state().checkpoint_due());
         ++i) {
      ASSERT_OK(mesh.Advance([] { return false; }, false).status());
    }
    EXPECT_FALSE(node.state->course()->state().checkpoint_due());
  };
  std::thread second([&] { run(nodes.back(), groups.back()); });
  run(nodes.front(), groups.front());
  second.join();
  EXPECT_EQ(nodes.front().state->Digest(), nodes.back().state->Digest());
}

TEST_F(MeshInProcess, ATensorOfOver2GiBIsSummedIntact) {
  Define({"strategy.ddp={}"});
  for (int i = 0; i < 2; ++i) Add();
  constexpr int64_t kValues = (int64_t{1} << 29) + 3;
  std::vector<at::Tensor> values = {at::full({kValues}, 1.0), at::full({kValues}, 2.0)};
  values[0][-1] = 40;
  std::list<Group> groups = FormGroups();
  for (int rank = 0; Group& group : groups) group.AllReduce(values[rank++]);
  for (Group& group : groups) ASSERT_OK(group.Await());
  EXPECT_EQ(groups.front().TakeBytesSent(), 4 * kValues);
  EXPECT_EQ(values[1].eq(3).count_nonzero().item<int64_t>(), kValues - 1);
  EXPECT_EQ(values[1][-1].item<float>(), 42);
}

}  // namespace
}  // namespace regatta
