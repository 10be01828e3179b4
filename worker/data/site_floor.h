// A site's floor: nothing leaves a daemon that is about fewer rows than its --min-rows. With a
// floor of zero, everything here passes.
#pragma once

#include "worker/data/dataset.h"
#include "worker/data/table_survey.h"

namespace regatta {

// Lists the column's categories that the job declared, or that `min_rows` rows share. The others
// count as missing, unless another site names them.
void NameCategories(const TableColumn& own, uint32_t min_rows, v1::Column& column);

// A class cannot be left out like that, so this is PermissionDenied if one may not be named.
absl::Status CheckClassNames(const TableColumn& label, uint32_t min_rows);

// The same for classes that are named by folders, or are large numbers. `data.limit` must not have
// been applied.
absl::Status CheckOtherClasses(const v1::JobSpec& spec, const Dataset& data, uint32_t min_rows);

// Whether the job's rows are a site's own. Its submitter chooses the partition, so that alone
// cannot say.
bool HasFloor(const v1::JobSpec& spec);

// PermissionDenied if the job would train on, or describe, too few rows.
absl::Status CheckRowFloor(const v1::JobSpec& spec, const Dataset& data, uint32_t min_rows);
// The same for the samples whose predictions are sent, under trust by predictions.
absl::Status CheckReferenceFloor(const Samples& reference, uint32_t min_rows);

// Whether an evaluation of at most `limit` of these samples may not be sent.
inline bool IsTooFew(const Samples& samples, uint64_t limit, uint32_t min_rows) {
  return samples.size() > 0 && std::min<uint64_t>(samples.size(), limit) < min_rows;
}

}  // namespace regatta
