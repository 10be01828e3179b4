#pragma once

#include "worker/data/dataset.h"

namespace regatta {

// Keeps the labels in memory, and reads the inputs as they are needed.
absl::StatusOr<Dataset> LoadHdf5(const v1::JobSpec& spec, const DataContext& context);

// The inputs alone.
absl::StatusOr<Samples> OpenHdf5Inputs(const Path& path, const v1::Data::Hdf5& settings);

}  // namespace regatta
