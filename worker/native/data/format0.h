// Format 0 is the oldest set of rules for reading data. A job that was stored under it knows its
// data by that format's summary, so a worker that goes on with the job must give the same summary.
#pragma once

#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// Continues the data's digest over about `most` evenly spaced samples of each part.
absl::Status DigestValuesAsFormat0(size_t most, Dataset& data);
// Continues the data's digest over the names and sizes of files.
void DigestNamesAsFormat0(const Path& root, const std::vector<Path>& files, Dataset& data);
// Clears the fields that format 0 does not have.
void StripToFormat0(v1::DataSummary& summary);

}  // namespace regatta
