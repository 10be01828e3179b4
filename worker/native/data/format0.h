// A job that was stored under format 0 knows its data by the summary of that format, so a worker
// that goes on with it must give the same one.
#pragma once

#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// Continues the data's digest over about `most` evenly spaced samples of each part.
absl::Status DigestValuesAsFormat0(size_t most, Dataset& data);
// Continues it over the names and sizes of files.
void DigestNamesAsFormat0(const Path& root, const std::vector<Path>& files, Dataset& data);
// Takes out what format 0 does not have.
void StripToFormat0(v1::DataSummary& summary);

}  // namespace regatta
