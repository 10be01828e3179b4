// The data sources, by their names in a job.
#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// The job's data on this worker, after `limit`. An error names the file; only Unavailable may pass
// by itself.
absl::StatusOr<Dataset> LoadDataset(const v1::JobSpec& spec, const DataContext& context);

// Gives a table the agreed inputs, and named classes their agreed numbers. It can be done again.
absl::Status Encode(const v1::DataSummary& agreed, Dataset& data);
absl::Status EncodeInputs(const v1::DataSummary& agreed, Samples& samples);

}  // namespace regatta
