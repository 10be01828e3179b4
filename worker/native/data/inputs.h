#pragma once

#include <string>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// New samples for a trained model.
struct Inputs {
  Samples samples;
  // Where each sample is a file: that file's path within the folder.
  std::vector<std::string> names = {};
};

// Opens a table, if the model was trained on one. Otherwise opens images or .pt files (alone or in
// a folder), an HDF5 file or an IDX file. `settings` and `trained` are the job's. InvalidArgument,
// with both shapes, if the samples do not fit the model.
absl::StatusOr<Inputs> OpenInputs(const Path& path, const v1::Data& settings,
                                  const v1::DataSummary& trained, const DataContext& context);

}  // namespace regatta
