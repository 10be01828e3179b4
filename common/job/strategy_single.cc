// `single`: one worker trains alone.
#include <algorithm>

#include "common/job/strategy.h"

namespace regatta {
namespace {

void ResolveSingle(const Section& settings, const v1::JobSpec& job) {
  settings.Number(settings.Has("steps") ? "steps" : "epochs", 1, kCount);
  settings.Require(!IsBalanced(job), "",
                   "one worker has nothing to balance. Remove data.partition.");
}

void CompileSingle(const v1::JobSpec& job, Plan& plan) {
  const v1::Strategy::Single& settings = job.strategy().single();
  plan.alone = true;
  plan.rounds = std::max(settings.epochs(), settings.steps());
  plan.work = settings.has_steps() ? RoundWork{.steps = 1} : RoundWork{.epochs = 1};
}

}  // namespace

const StrategyDefinition& SingleStrategy() {
  static constexpr StrategyDefinition kDefinition{
      .name = "single", .resolve = ResolveSingle, .compile = CompileSingle};
  return kDefinition;
}

}  // namespace regatta
