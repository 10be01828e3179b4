#include "common/job/adapters.h"
#include "common/json/print_message.h"
#include "tests/support.h"

namespace regatta {
namespace {

absl::StatusOr<v1::JobSpec> Tuning(const std::vector<std::string>& settings) {
  return ParseJob(R"({"model": {"gpt2": {}, "pretrained": {"hub": "a/b"}, "lora": {}},
    "data": {"tokens": {"path": "t"}}, "strategy": {"personalized": {}}, "workers": {"count": 2}})",
                  settings);
}

TEST(FinetuningJob, OnlyAFullFineTuneHasALowerDefaultRate) {
  EXPECT_EQ(Tuning({})->optimizer().adamw().lr(), 1e-3);
  const std::string full = R"(model={"gpt2": {}, "pretrained": {"hub": "a/b"}})";
  EXPECT_EQ(Tuning({full})->optimizer().adamw().lr(), 5e-5);
  EXPECT_EQ(Tuning({full, "optimizer.sgd.momentum=0.9"})->optimizer().sgd().lr(), 5e-5);
}

TEST(FinetuningJob, GivingHetlorasShareToKeepAddsNoPenalty) {
  const std::string hetlora = "strategy.personalized.aggregation=hetlora";
  EXPECT_EQ(PrintMessage(*Tuning({hetlora, "model.lora.pruning.keep=0.99"}), JsonStyle::kSettings),
            PrintMessage(*Tuning({hetlora}), JsonStyle::kSettings));
}

TEST(FinetuningJob, ResolvingAgainChangesNothing) {
  for (const std::vector<std::string>& settings : std::vector<std::vector<std::string>>{
           {},
           {"model.llama={}", "strategy.personalized.aggregation=hetlora",
            "model.lora.ranks=[4, 8]"},
           {"model.lora.experts=[2]", "model.lora.router.alternating={}",
            "model.gpt2.attn_pdrop=0"},
           {"model.lora.experts=[2]", "model.lora.router.none={}", "data.text.path=a.csv"},
           {"strategy.personalized.trust.oracle.topics=[[1, 0], [0.5, 0.5]]"}}) {
    absl::StatusOr<v1::JobSpec> job = Tuning(settings);
    ASSERT_OK(job.status());
    const std::string printed = PrintMessage(*job, JsonStyle::kSettings);
    EXPECT_EQ(PrintMessage(ParseJob(printed).value(), JsonStyle::kSettings), printed);
  }
}

TEST(FinetuningJob, WhatWouldFailLaterOrDoNothingIsRefusedAtOnce) {
  const std::string own = "strategy.personalized.";
  for (const auto& [settings, message] :
       std::vector<std::pair<std::vector<std::string>, std::string>>{
           {{"model.lora.ranks=[8, 8, 8]"}, "one for each of the 2 workers"},
           {{"model.lora.ranks=[4, 8]"}, "cannot mix unequal ranks"},
           {{"model.lora.ranks=[4, 8]", "model.lora.experts=[2]", own + "aggregation=default"},
            "unequal ranks need one expert"},
           {{"model.lora.ranks=[4, 8]", "strategy.fedavg={}"}, "only under the personalized"},
           {{"model.lora.experts=[2, 3]"}, "equally many"},
           {{"model.lora.experts=[1, 3]", own + "share=expert_01"}, "at least two experts"},
           {{"model.lora.experts=[2]", "model.lora.router.expert0_importance=1"}, "below 1"},
           {{"model.lora.experts=[2]", "model.lora.router.alternating={}", "strategy.ddp={}"},
            "needs the personalized"},
           {{"model.lora.router.joint={}"}, "nothing to route"},
           {{own + "share=ffalora", own + "aggregation=flexlora"}, "both factors"},
           {{own + "trust.uniform={}", own + "trust.temperature=2"}, "no scores"},
           {{own + "trust.temperature=0"}, "trust.temperature"},
           {{own + "trust.oracle.topics=[[1], [0]]"}, "not all zero"},
           {{own + "trust.oracle.topics=[[1], 2]"}, "topics[1]: expected a list"},
           {{own + "trust.local={}", own + "validation_holdout=0.2"},
            "nothing in this job validates"},
           {{own + "trust.predictions={}", "data.text.path=a", "data.partition.local={}"},
            "public samples"},
           {{"data.partition.balanced={}"}, "nothing to balance"},
           {{"workers.count=129"}, "at most 128 clients"},
           {{"strategy.fsdp={}"}, "Use ddp"},
           {{"model.gpt2.n_layer=2"}, "config.json decides it"},
           {{"model.mlp={}"}, "only gpt2 and llama"},
           {{"model.pretrained.hub=../b"}, "is not a name"},
           {{"model.pretrained.hub=/models/b"}, "is not a name"},
           {{"model.pretrained.revision=a?b"}, "is not a name"},
           {{"model.pretrained.path=b", "model.pretrained.revision=main"}, "only a hub"}}) {
    EXPECT_TRUE(FailsWith(Tuning(settings), message));
  }
  EXPECT_TRUE(FailsWith(ParseJob(kSmallestJob, {"model.gpt2={}", "model.lora={}"}),
                        "Add model.pretrained"));
  EXPECT_TRUE(
      FailsWith(ParseJob(kSmallestJob, {"model.llama.num_key_value_heads=5"}), "must divide"));
}

TEST(FinetuningJob, EachStrategySharesWhatItsNameSays) {
  const std::vector<std::string> tensors = {
      "h.0.attn.c_proj.lora_B.weight",         "h.0.mlp.experts.0.c_fc.lora_A.weight",
      "h.0.mlp.experts.0.c_fc.lora_B.weight",  "h.0.mlp.experts.1.c_fc.lora_B.weight",
      "h.0.mlp.experts.10.c_fc.lora_B.weight", "h.0.mlp.router.0.weight"};
  for (const auto& [share, expected] :
       std::vector<std::pair<std::string, std::string>>{{"all", "SSSSSS"},
                                                        {"experts", "SSSSSP"},
                                                        {"expert_0", "SSSPPP"},
                                                        {"expert_01", "SSSSPP"},
                                                        {"ffalora", "SFSSSS"},
                                                        {"fedsalora", "SSPPPS"}}) {
    const v1::JobSpec job =
        Tuning({"model.lora.experts=[11]", "strategy.personalized.share=" + share}).value();
    std::string found;
    for (const std::string& tensor : tensors)
      found += "SPF"[static_cast<int>(SharingOf(job, tensor))];
    EXPECT_EQ(found, expected) << share;
    EXPECT_EQ(HasPrivateTensors(job, 1), absl::StrContains(expected, 'P')) << share;
  }
}

}  // namespace
}  // namespace regatta
