#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/job/resolve_parts.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr double kMaxRank = 1024;
constexpr double kMaxExperts = 64;
constexpr double kMaxRouterSteps = 100000;

void ResolvePerClient(const Section& lora, std::string_view name, double fallback, double most,
                      const google::protobuf::RepeatedField<uint32_t>& values,
                      const v1::JobSpec& job, const Plan& plan) {
  lora.Numbers(name, {fallback}, {.low = 1, .high = most});
  const uint32_t count = job.workers().count();
  lora.Require(values.size() == 1 || std::cmp_equal(values.size(), count), name,
               absl::StrCat("has ", values.size(), " values. Give one, or one for each of the ",
                            count, " workers."));
  lora.Require(plan.personalized() || std::ranges::min(values) == std::ranges::max(values), name,
               "only under the personalized strategy can workers differ. Give one value.");
}

void ResolveRouter(const Section& router, const Plan& plan) {
  const std::string kind = router.Choose("joint");
  if (kind == "none") {
    router.Forbid({"balance_weight", "expert0_importance"},
                  "there is no router to balance. Remove it.");
    return;
  }
  router.Number("balance_weight", 0.01, kNotNegative);
  router.Number("expert0_importance", 0.5, kBelowOne);
  if (kind != "alternating") return;
  router.Require(plan.personalized(), kind, "it needs the personalized strategy.");
  const Section turns = router.Enter(kind);
  turns.Number("every", 1, kCount);
  turns.Number("steps", 1, {.high = kMaxRouterSteps});
  turns.Word("data", {"validation", "train"});
  turns.Number("lr_scale", 1, kNotNegative);
}

}  // namespace

void ResolveAdapters(const Section& root, const v1::JobSpec& job, const Plan& plan) {
  const Section lora = root.Enter("model").Enter("lora");
  const v1::Lora& settings = job.model().lora();
  lora.Require(job.model().has_pretrained(), "",
               "adapters go on a frozen gpt2 or llama. Add model.pretrained.");
  lora.Require(!plan.sharded, "", "fsdp shards what is trained, and adapters are small. Use ddp.");
  ResolvePerClient(lora, "ranks", 8, kMaxRank, settings.ranks(), job, plan);
  ResolvePerClient(lora, "experts", 1, kMaxExperts, settings.experts(), job, plan);
  lora.Number("alpha", 16, kPositive);
  lora.Word("scaling", {"sqrt_rank", "rank"});
  lora.Number("dropout", 0, kBelowOne);
  if (std::ranges::max(settings.experts()) == 1) {
    lora.Check("top_k", kCount);
    lora.Forbid({"router"}, "one expert has nothing to route. Raise experts, or remove it.");
  } else {
    ResolveRouter(lora.Enter("router"), plan);
    if (!settings.router().has_none()) lora.Number("top_k", 2, kCount);
    lora.Require(!settings.router().has_none() || !lora.Has("top_k"), "top_k",
                 "without a router, every token uses all the experts. Remove it.");
  }
  // The aggregation `hetlora` needs `keep` even without a penalty.
  const bool hetlora = job.strategy().personalized().aggregation() == "hetlora";
  if (!hetlora && !lora.Has("pruning")) return;
  const Section pruning = lora.Enter("pruning");
  pruning.Number("weight", hetlora ? 0 : 0.01, kNotNegative);
  pruning.Number("keep", 0.99, {.high = 1, .exclude_low = true});
}

}  // namespace regatta
