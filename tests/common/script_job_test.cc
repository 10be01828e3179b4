#include "common/job/deal.h"
#include "common/job/evaluation.h"
#include "common/job/resolve.h"
#include "common/job/traits.h"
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
           {{"strategy.ddp={}"}, "strategy.ddp: a script cannot train in a mesh"},
           {{"strategy.fsdp={}"}, "strategy.fsdp: a script cannot train in a mesh"},
           {{"strategy.diloco.transport=mesh"}, "diloco.transport: a script cannot"},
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

TEST(ScriptJob, EachSpareProcessMayHoldUpOneShard) {
  EXPECT_EQ(UpdatesNeeded(ScriptJobWith({"workers.count=10", "workers.processes=4"}).value()), 8);
  EXPECT_EQ(UpdatesNeeded(ScriptJobWith({"workers.count=10"}).value()), 5);
}

TEST(Evaluation, ABuiltInModelsFiguresAreNamedToo) {
  const v1::JobSpec job = JobWith({});
  v1::TaskResult part;
  part.set_samples(4);
  part.set_loss_sum(2);
  part.set_correct(3);
  EvaluationSums sums;
  sums.Add(job, 0, "a", part);
  const v1::EvalResult eval = ResultOf(job, sums, 1);
  EXPECT_THAT(eval.metrics(), testing::UnorderedElementsAre(testing::Pair("loss", 0.5),
                                                            testing::Pair("accuracy", 0.75)));
  EXPECT_EQ(DescribeEvaluation(eval), "round 1: accuracy 75.00%, loss 0.5000 on 4 test samples");
}

}  // namespace
}  // namespace regatta
