#include "common/job/deal.h"
#include "common/job/evaluation.h"
#include "common/job/resolve.h"
#include "common/job/strategy.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "tests/support.h"

namespace regatta {
namespace {

absl::StatusOr<v1::JobSpec> ScriptJobWith(const std::vector<std::string>& settings) {
  return ParseJob(R"({"model": {"script": {"path": "./train.py"}}, "strategy": {"fedavg": {}}})",
                  settings);
}

TEST(ScriptJob, ResolvesToItselfAndPrintsItsConfigAsItWasGiven) {
  absl::StatusOr<v1::JobSpec> job =
      ScriptJobWith({R"(model.script.config={"a": [1, 0.5, null, {"b": true}]})",
                     "model.script.config.net.width=128", "model.script.config.net.kind=wide",
                     "strategy.diloco.rounds=2", "data.limit=10"});
  ASSERT_OK(job.status());
  const std::string printed = PrintMessage(*job, JsonStyle::kSettings);
  EXPECT_EQ(
      Json::parse(printed)["model"].dump(),
      R"({"script":{"path":"train.py","config":{"a":[1,0.5,null,{"b":true}],"net":{"kind":"wide","width":128}}}})");
  EXPECT_EQ(job->strategy().diloco().transport(), "hub");
  ASSERT_OK(ResolveJob(*job));
  EXPECT_EQ(PrintMessage(*job, JsonStyle::kSettings), printed);
}

TEST(ScriptJob, RefusesByNameWhatItCannotHave) {
  for (const auto& [settings, message] :
       std::vector<std::pair<std::vector<std::string>, std::string>>{
           {{"optimizer.sgd.lr=1"}, "optimizer: a script's job has none"},
           {{"loss=mse"}, "loss: a script's"},
           {{"precision=fp32"}, "precision: a script's"},
           {{"data.builtin=mnist"}, "data.builtin: a script's"},
           {{"data.normalize={}"}, "data.normalize: a script's"},
           {{"evaluation.holdout=0.1"}, "evaluation.holdout: a script's"},
           {{"model.activation_checkpointing=true"}, "activation_checkpointing: a script's"},
           {{"model.lora={}"}, "model.lora: a script's"},
           {{"model.pretrained.path=x"}, "model.pretrained: a script's"},
           {{"strategy.fedavg.proximal_mu=1"}, "proximal_mu: a script's"},
           {{"strategy.fsdp.shard=optimizer"}, "strategy.fsdp.shard: a script is sharded by FSDP2"},
           {{"strategy.ddp={}", "workers.count=2", "workers.processes=1"},
            "workers.processes: in a mesh"},
           {{"strategy.ddp={}", "data.partition.balanced={}", "micro_batch_size=200"},
            "at most 128"},
           {{"strategy.personalized={}"}, "strategy.personalized: it is for the built-in"},
           {{"model.script={}"}, "needs one of path, name"},
           {{"model.script.path=../train.py"}, "below the job file's folder"},
           {{R"(model.script.files=["/etc"])"}, "below the job file's folder"},
           {{"model.script.name=a/b"}, "model.script.name"},
           {{"model.script.name=a", R"(model.script.files=["b"])"}, "files: nothing travels"},
           {{"model.script.config.a=" + std::string(70000, 'x')}, "at most 64 KiB"},
           {{"model.script.config.a=" + std::string(17, '[') + std::string(17, ']')},
            "nest at most"},
           {{"model.script.config.a=9007199254740993"}, "would be rounded"},
           {{"model.script.config.a=1", "model.script.config.a.b=1"}, "is no object"},
           {{"workers.count=2", "workers.processes=3"}, "workers.processes: must be"},
           {{"workers.count=4", "workers.processes=2", "workers.min=3"}, "workers.min: must be"},
           {{"workers.count=2", "workers.processes=1", "data.partition.local={}"},
            "from shard to dataset"}}) {
    EXPECT_TRUE(FailsWith(ScriptJobWith(settings), message));
  }
  EXPECT_TRUE(FailsWith(ParseJob(kSmallestJob, {"workers.processes=1"}), "only a script"));
}

TEST(RecipeJob, ResolvesToItselfAndRefusesWhatItWouldIgnore) {
  const std::string flower = R"({"model": {"flower": {}}, "strategy": {"fedavg": {}}})";
  const std::string language = R"({"model": {"huggingface": {"name": "a/b", "lora": {}}},
      "data": {"dataset": {"path": "a.jsonl"}}, "strategy": {"ddp": {}}})";
  for (const std::string& text : {flower, language}) {
    const std::string printed = PrintMessage(ParseJob(text, {}).value(), JsonStyle::kSettings);
    EXPECT_EQ(PrintMessage(ParseJob(printed, {}).value(), JsonStyle::kSettings), printed);
  }
  EXPECT_TRUE(HasAdapters(ParseJob(language, {}).value()));
  for (const char* setting : {"batch_size=4", "strategy.fedavg.local_epochs=2", "data.limit=5",
                              "optimizer.sgd={}", "evaluation.max_batches=1"}) {
    EXPECT_TRUE(FailsWith(ParseJob(flower, {setting}), "a Flower app decides that")) << setting;
  }
  EXPECT_TRUE(FailsWith(ParseJob(flower, {"strategy.ddp={}"}), "trains under"));
  EXPECT_TRUE(FailsWith(ParseJob(flower, {"model.flower.app=../a"}), "below the job file"));
  EXPECT_TRUE(FailsWith(ParseJob(language, {"model.lora={}"}), "inside model.huggingface"));
  EXPECT_TRUE(FailsWith(ParseJob(language, {"data.builtin=mnist"}), "reads its data from"));
  EXPECT_TRUE(FailsWith(ParseJob(language, {"data.dataset.path={shard}.csv"}), "needs"));
  EXPECT_TRUE(FailsWith(ParseJob(kSmallestJob, {"data.dataset.path=a"}), "only model.huggingface"));
}

TEST(ScriptJob, NeedsAllItsWorkersForAStepUnlessItAccumulates) {
  for (const char* strategy : {"strategy.ddp={}", "strategy.fsdp={}"}) {
    v1::JobSpec job = ScriptJobWith({strategy, "workers.count=4"}).value();
    ASSERT_OK(ResolveJob(job));
    EXPECT_FALSE(job.has_micro_batch_size());
    EXPECT_EQ(job.workers().min(), 4);
    EXPECT_TRUE(Plan(job).joined_batch_shrinks);
    for (const char* setting : {"micro_batch_size=128", "data.partition.balanced={}"}) {
      job = ScriptJobWith({strategy, "workers.count=4", setting}).value();
      EXPECT_EQ(job.workers().min(), 2);
      EXPECT_FALSE(Plan(job).joined_batch_shrinks);
    }
  }
}

TEST(ScriptJob, HasNoShardStatesInAMesh) {
  EXPECT_TRUE(Plan(ScriptJobWith({"strategy.diloco={}"}).value()).hub_keeps_shard_states);
  const Plan plan(ScriptJobWith({"strategy.diloco.transport=mesh"}).value());
  EXPECT_TRUE(plan.mesh);
  EXPECT_FALSE(plan.hub_keeps_shard_states);
  EXPECT_FALSE(plan.shard_state_travels);
}

TEST(ExternalJob, MayTrainInAMeshButIsNotSharded) {
  const auto under = [](const std::string& strategy) {
    return ParseJob(R"({"model": {"external": {"name": "net"}}})", {strategy});
  };
  EXPECT_EQ(under("strategy.ddp={}").status(), absl::OkStatus());
  EXPECT_EQ(under("strategy.local_sgd.transport=mesh").status(), absl::OkStatus());
  EXPECT_TRUE(FailsWith(under("strategy.fsdp={}"), "strategy.fsdp: an external model"));
}

TEST(Strategies, EachOneThatAJobCanNameHasADefinition) {
  std::vector<std::string_view> defined;
  defined.reserve(kStrategyTable.size());
  for (const auto strategy : kStrategyTable) defined.push_back(strategy().name);
  const auto& kinds = *v1::Strategy::descriptor()->real_oneof_decl(0);
  for (int i = 0; i < kinds.field_count(); ++i)
    EXPECT_THAT(defined, testing::Contains(kinds.field(i)->name()));
}

TEST(ScriptJob, EachSpareProcessMayHoldUpOneShard) {
  EXPECT_EQ(UpdatesNeeded(Plan(ScriptJobWith({"workers.count=10", "workers.processes=4"}).value())),
            8);
  EXPECT_EQ(UpdatesNeeded(Plan(ScriptJobWith({"workers.count=10"}).value())), 5);
}

TEST(Evaluation, ABuiltInModelsFiguresAreNamedToo) {
  const Plan plan(JobWith({}));
  v1::TaskResult part;
  part.set_samples(4);
  part.set_loss_sum(2);
  part.set_correct(3);
  EvaluationSums sums;
  sums.Add(plan, 0, "a", part);
  const v1::EvalResult eval = ResultOf(plan, sums, 1);
  EXPECT_THAT(eval.metrics(), testing::UnorderedElementsAre(testing::Pair("loss", 0.5),
                                                            testing::Pair("accuracy", 0.75)));
  EXPECT_EQ(DescribeEvaluation(eval), "round 1: accuracy 75.00%, loss 0.5000 on 4 test samples");
}

}  // namespace
}  // namespace regatta
