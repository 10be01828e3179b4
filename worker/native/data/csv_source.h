#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Reads the table twice, and keeps its cells in a temporary file. The samples have no shape, and
// cannot be read, until they are given an encoding.
absl::StatusOr<Dataset> LoadCsv(const v1::JobSpec& spec, const DataContext& context);

// Opens every row of a table as the inputs of a trained model, whose data `trained` describes. The
// table need have no labels.
absl::StatusOr<Samples> OpenTableInputs(const Path& path, const v1::Data::Csv& settings,
                                        const v1::DataSummary& trained, const DataContext& context);

}  // namespace regatta
