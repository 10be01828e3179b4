// The parts of ResolveJob that have files of their own. Each section is a part of `job`. A
// `plan` was compiled once the strategy was resolved, so its copy of the job lacks later defaults.
#pragma once

#include "common/job/plan.h"
#include "common/job/section.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

inline constexpr uint32_t kDefaultBatch = 128;

// These three come before all else, so that what a script does for itself is refused as such.
void ResolveScript(const Section& root, v1::JobSpec& job);
void ResolveFlower(const Section& root, v1::JobSpec& job);
void ResolveHuggingFace(const Section& root, v1::JobSpec& job);
// Checks a path in the field `name` of a data source.
void CheckDataPath(const Section& source, std::string_view name, const std::string& path,
                   const v1::JobSpec& job);
void ResolveModel(const Section& model, const v1::JobSpec& job);
// After the model.
void ResolveData(const Section& data, const v1::JobSpec& job);
void ResolveInnerOptimizer(const Section& optimizer, const v1::JobSpec& job, const Plan& plan);
// `sgd_lr` is the default rate if the kind is SGD.
void ResolveOuterOptimizer(const Section& optimizer, const v1::OuterOptimizer& settings,
                           double sgd_lr);
// After the strategy and the workers. `root` is the whole job.
void ResolveAdapters(const Section& root, const v1::JobSpec& job, const Plan& plan);

// Of a language model's fields, only the dropout fields and pad_token_id may differ from its
// pretrained checkpoint's.
bool IsDropoutField(std::string_view name);

// Once all else is resolved: whether a round could be stored, as far as the job alone tells.
void CheckModelSize(const Section& root, const v1::JobSpec& job, const Plan& plan);

// It may add the figure of `evaluation.best` to `evaluation.metrics`.
void ResolveEvaluation(const Section& evaluation, v1::JobSpec& job);
void ResolveClassWeights(const Section& root, const v1::JobSpec& job);

// ResolvePrivacy needs `workers.count` to be resolved, and CheckPrivateJob everything else. `error`
// is the status in which `root` records its errors.
void ResolvePrivacy(const Section& root, const v1::JobSpec& job, const absl::Status& error);
void CheckPrivateJob(const Section& root, const v1::JobSpec& job);

}  // namespace regatta
