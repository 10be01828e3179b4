// The strategies that a job may name. All that is particular to one is in its definition, and the
// rest of the code reads the Plan that the definition fills in.
#pragma once

#include <array>
#include <string_view>

#include "common/job/plan.h"
#include "common/job/section.h"

namespace regatta {

struct StrategyDefinition {
  // The name of the strategy's field in v1::Strategy.
  std::string_view name;
  // Whether a `regatta.Worker` can train under it.
  bool trains_external_models = false;
  // Gives the strategy's own section its defaults, and checks it. The model and the data are
  // resolved by then.
  void (*resolve)(const Section& settings, const v1::JobSpec& job) = nullptr;
  // For rules that need the workers and the adapters too. `root` is the whole job. May be null.
  void (*resolve_with_workers)(const Section& root, const v1::JobSpec& job) = nullptr;
  // Fills in the fields of the plan that are the strategy's to set, where their defaults are wrong.
  // It must tolerate any values, as the job may not have been checked yet.
  void (*compile)(const v1::JobSpec& job, Plan& plan) = nullptr;
};

const StrategyDefinition& SingleStrategy();
const StrategyDefinition& FedAvgStrategy();
const StrategyDefinition& LocalSgdStrategy();
const StrategyDefinition& DiLoCoStrategy();
const StrategyDefinition& DdpStrategy();
const StrategyDefinition& FsdpStrategy();
const StrategyDefinition& PersonalizedStrategy();

inline constexpr std::array kStrategyTable = {SingleStrategy,      FedAvgStrategy, LocalSgdStrategy,
                                              DiLoCoStrategy,      DdpStrategy,    FsdpStrategy,
                                              PersonalizedStrategy};

// Null if the job names none.
inline const StrategyDefinition* StrategyOf(const v1::JobSpec& job) {
  const std::string_view name = KindOf(job.strategy());
  for (const auto strategy : kStrategyTable) {
    if (strategy().name == name) return &strategy();
  }
  return nullptr;
}

}  // namespace regatta
