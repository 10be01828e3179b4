// `ddp` and `fsdp`: every step is taken on the gradients of all the workers.
#include "common/job/strategy.h"

namespace regatta {
namespace {

void ResolveDdp(const Section& settings, const v1::JobSpec& /*job*/) {
  settings.Number(settings.Has("steps") ? "steps" : "epochs", 1, kCount);
}

void ResolveFsdp(const Section& settings, const v1::JobSpec& job) {
  ResolveDdp(settings, job);
  settings.Word("shard", {"full", "gradients", "optimizer"});
  const std::string& shard = job.strategy().fsdp().shard();
  settings.Require(
      !job.model().has_torchscript() || shard != "full", "shard",
      R"("full" gathers a model block by block, and a TorchScript module runs as one. Use "gradients" or "optimizer".)");
  settings.Require(
      !IsScript(job) || shard != "optimizer", "shard",
      R"(a script is sharded by FSDP2, which has nothing like "optimizer". Use "gradients" or "full".)");
}

// `Settings` is the section of either strategy.
template <typename Settings>
void CompileGradients(const Settings& settings, Plan& plan) {
  plan.exchange = Exchange::kGradients;
  plan.mesh = true;
  plan.rounds = settings.steps();
  plan.epochs = settings.epochs();
  plan.work = {.steps = 1};
}

void CompileDdp(const v1::JobSpec& job, Plan& plan) {
  CompileGradients(job.strategy().ddp(), plan);
}

void CompileFsdp(const v1::JobSpec& job, Plan& plan) {
  CompileGradients(job.strategy().fsdp(), plan);
  plan.sharded = true;
}

}  // namespace

const StrategyDefinition& DdpStrategy() {
  static constexpr StrategyDefinition kDefinition{
      .name = "ddp", .trains_external_models = true, .resolve = ResolveDdp, .compile = CompileDdp};
  return kDefinition;
}

const StrategyDefinition& FsdpStrategy() {
  static constexpr StrategyDefinition kDefinition{
      .name = "fsdp", .resolve = ResolveFsdp, .compile = CompileFsdp};
  return kDefinition;
}

}  // namespace regatta
