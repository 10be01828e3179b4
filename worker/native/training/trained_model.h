#pragma once

#include <memory>

#include "regatta/internal/trainer.pb.h"
#include "worker/native/training/learner.h"

namespace regatta {

// A folder of results, loaded again.
struct TrainedModel {
  v1::JobSpec spec;
  v1::DataSummary data;
  std::unique_ptr<Learner> learner;
};

// `folder` may be a client's within the results. LibTorch's exceptions pass through.
absl::StatusOr<TrainedModel> LoadTrainedModel(const Path& folder,
                                              const internal::TrainerConfig& config);

}  // namespace regatta
