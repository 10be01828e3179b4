// How sites whose tables differ come to one set of inputs.
#pragma once

#include "absl/status/status.h"
#include "common/job/encoding.h"

namespace regatta {

// Sets the table of `agreed`, and the shape that follows. FailedPrecondition says what the job must
// declare.
absl::Status AgreeOnTable(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed);
// Like AgreeOnTable, but takes the table and the shape from the description of an earlier job.
void InheritTable(const v1::DataSummary& earlier, const Sites& sites, v1::DataSummary& agreed);

// FailedPrecondition unless a site's table can be given the agreed inputs.
absl::Status CheckTable(const v1::DataSummary& agreed, const v1::DataSummary& own);
// For a site whose table fits the agreed one: notes on its columns and categories that have no
// input.
std::vector<std::string> NotesOnTable(const v1::DataSummary& agreed, const v1::DataSummary& own);

// Finds a column that is not an input but still counts in a row's hash, and that only one of the
// two tables has. Such a column changes which rows are held out. Empty if there is none.
std::string ChangedColumn(const v1::Table& earlier, const v1::Table& own);

}  // namespace regatta
