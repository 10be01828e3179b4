// `local_sgd` and `diloco`: workers take steps of their own, and then combine their changes.
#include "common/job/resolve_parts.h"
#include "common/job/strategy.h"

namespace regatta {
namespace {

constexpr double kMaxSyncEvery = 100000;

void ResolveLocalSgd(const Section& settings, const v1::JobSpec& job) {
  settings.Number("rounds", 1, kCount);
  settings.Number("sync_every", 100, {.low = 1, .high = kMaxSyncEvery});
  if (RunsUserCode(job)) settings.Default("transport", "hub");
  settings.Word("transport", {"mesh", "hub"});
}

void ResolveDiLoCo(const Section& settings, const v1::JobSpec& job) {
  ResolveLocalSgd(settings, job);
  const Section outer = settings.Enter("outer_optimizer");
  const v1::OuterOptimizer& optimizer = job.strategy().diloco().outer_optimizer();
  if (outer.Choose("sgd") == "sgd") {
    const Section sgd = outer.Enter("sgd");
    const double momentum = sgd.Number("momentum", 0.9, kNotNegative);
    // Nesterov's form is defined only with momentum, and without dampening.
    sgd.Flag("nesterov", momentum > 0 && optimizer.sgd().dampening() == 0);
  }
  ResolveOuterOptimizer(outer, optimizer, 0.7);
}

// `Settings` is the section of either strategy.
template <typename Settings>
void CompileLocalSteps(const Settings& settings, Plan& plan) {
  plan.exchange = Exchange::kChanges;
  plan.mesh = settings.transport() == "mesh";
  plan.rounds = settings.rounds();
  plan.sync_every = settings.sync_every();
  plan.work = {.steps = settings.sync_every()};
  plan.compressible = true;
}

void CompileLocalSgd(const v1::JobSpec& job, Plan& plan) {
  CompileLocalSteps(job.strategy().local_sgd(), plan);
}

void CompileDiLoCo(const v1::JobSpec& job, Plan& plan) {
  CompileLocalSteps(job.strategy().diloco(), plan);
  plan.outer_optimizer = job.strategy().diloco().outer_optimizer();
}

}  // namespace

const StrategyDefinition& LocalSgdStrategy() {
  static constexpr StrategyDefinition kDefinition{.name = "local_sgd",
                                                  .trains_external_models = true,
                                                  .resolve = ResolveLocalSgd,
                                                  .compile = CompileLocalSgd};
  return kDefinition;
}

const StrategyDefinition& DiLoCoStrategy() {
  static constexpr StrategyDefinition kDefinition{.name = "diloco",
                                                  .trains_external_models = true,
                                                  .resolve = ResolveDiLoCo,
                                                  .compile = CompileDiLoCo};
  return kDefinition;
}

}  // namespace regatta
