#pragma once

#include <string>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// New samples for a trained model.
struct Inputs {
  Samples samples;
  // Where each is a file: its path from the folder.
  std::vector<std::string> names = {};
};

// A table, if the model was trained on one. Otherwise images or .pt files, alone or in a folder, an
// HDF5 file or an IDX file. `settings` and `trained` are the job's. InvalidArgument, with both
// shapes, if they do not fit.
absl::StatusOr<Inputs> OpenInputs(const Path& path, const v1::Data& settings,
                                  const v1::DataSummary& trained, const DataContext& context);

}  // namespace regatta
