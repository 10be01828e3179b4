#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Keeps the labels in memory, and reads the inputs as they are needed.
absl::StatusOr<Dataset> LoadHdf5(const v1::JobSpec& spec, const DataContext& context);

// The inputs alone, for a model that was trained on `settings`. Of a file with both splits, they
// are the test data's.
absl::StatusOr<Samples> OpenHdf5Inputs(const Path& path, const v1::Data& settings,
                                       const v1::DataSummary& trained);

}  // namespace regatta
