// How arrays as they are stored, in HDF5 or by torch.save, become a model's inputs.
#pragma once

#include <string>

#include "worker/native/data/dataset.h"

namespace regatta {

// Decides the scale and the layout of the arrays from the training data, whose type is in
// `data.found`. Gives the training and the test samples a reader that applies both. `test_type` is
// like DataSummary's `input_type`. InvalidArgument says what the job must declare.
absl::Status SettleArrays(const v1::JobSpec& spec, const DataContext& context,
                          const std::string& test_type, Dataset& data);

// Like SettleArrays, for new arrays of `type`. It follows `trained`, which describes the data of a
// model that was trained on `settings`.
absl::Status PrepareArrays(const v1::Data& settings, const v1::DataSummary& trained,
                           const std::string& type, Samples& samples);

}  // namespace regatta
