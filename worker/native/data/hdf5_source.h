#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Keeps the labels in memory, and reads the inputs as they are needed.
absl::StatusOr<Dataset> LoadHdf5(const v1::JobSpec& spec, const DataContext& context);

// Opens only the inputs, for a model that was trained on `settings`. In a file with both splits, it
// opens the test inputs.
absl::StatusOr<Samples> OpenHdf5Inputs(const Path& path, const v1::Data& settings,
                                       const v1::DataSummary& trained);

}  // namespace regatta
