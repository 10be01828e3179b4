#pragma once

#include "worker/native/data/table_plan.h"

namespace regatta {

// The first pass over a CSV file. It settles the kinds of the plan's columns that are not known
// yet, and returns the file's decimal mark. InvalidArgument names the line. Where there are two
// ways to read the file, it also says what the job must declare.
absl::StatusOr<char> SurveyTable(const Path& path, bool training, const DataContext& context,
                                 TablePlan& plan);

// The advice for an error: what a job may declare of a column that has a `word` among numbers.
std::string AskAboutWord(const TableColumn& column, std::string_view word);

}  // namespace regatta
