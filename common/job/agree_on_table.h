// How sites whose tables differ come to one set of inputs.
#pragma once

#include "absl/status/status.h"
#include "common/job/encoding.h"

namespace regatta {

// Sets the table of `agreed`, and the shape that follows. FailedPrecondition says what the job must
// declare.
absl::Status AgreeOnTable(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed);
// The same from the description of an earlier job.
void InheritTable(const v1::DataSummary& earlier, const Sites& sites, v1::DataSummary& agreed);

// FailedPrecondition unless a site's table can be given the agreed inputs.
absl::Status CheckTable(const v1::DataSummary& agreed, const v1::DataSummary& own);
// What of a site's table that fits has no input.
std::vector<std::string> NotesOnTable(const v1::DataSummary& agreed, const v1::DataSummary& own);

}  // namespace regatta
