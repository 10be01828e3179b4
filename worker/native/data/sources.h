// The data sources, by their names in a job.
#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// The job's data on this worker, after `limit`. An error names the file. Only Unavailable may go
// away by itself.
absl::StatusOr<Dataset> LoadDataset(const v1::JobSpec& spec, const DataContext& context);

// Applies the description that the workers have agreed on: a table's encoding, and the numbers of
// named classes. It may be called again.
absl::Status Encode(const v1::DataSummary& agreed, Dataset& data);
absl::Status EncodeInputs(const v1::DataSummary& agreed, Samples& samples);

}  // namespace regatta
