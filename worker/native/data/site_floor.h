// A site's floor on rows: nothing leaves a daemon that is about fewer rows than its --min-rows.
// With a floor of zero, every check here passes.
#pragma once

#include "common/job/plan.h"
#include "worker/native/data/dataset.h"
#include "worker/native/data/table_plan.h"

namespace regatta {

// Lists in `column` the categories that the job declared, or that at least `min_rows` rows share.
// The others count as missing, unless another site names them. Returns whether all were listed.
bool NameCategories(const TableColumn& own, uint32_t min_rows, v1::Column& column);
// Sets the data's `class_rows`, for the classes that at least `min_rows` rows share. A class cannot
// be left out as a category can, so this is PermissionDenied if a rarer class would have to be
// named. `data.limit` must not have been applied.
absl::Status NameClasses(const v1::JobSpec& spec, uint32_t min_rows, Dataset& data);

// Whether the floor applies, because the job's rows are a site's own. The job's submitter chooses
// the partition, so the partition alone cannot decide that.
bool HasFloor(const v1::JobSpec& spec);

// PermissionDenied if the job would train on, or describe, too few rows.
absl::Status CheckRowFloor(const Plan& plan, const Dataset& data, uint32_t min_rows);
// Like CheckRowFloor, for the samples whose predictions are sent under `trust.predictions`.
absl::Status CheckReferenceFloor(const Samples& reference, uint32_t min_rows);

// Whether an evaluation of at most `limit` of these samples may not be sent.
inline bool IsTooFew(const Samples& samples, uint64_t limit, uint32_t min_rows) {
  return samples.size() > 0 && std::min<uint64_t>(samples.size(), limit) < min_rows;
}

}  // namespace regatta
