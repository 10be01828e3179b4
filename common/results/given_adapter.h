#pragma once

#include "absl/status/status.h"
#include "common/base/file.h"
#include "common/tensor/tensor_file.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// For the job's `init_from`. An adapter's tensors do not say what they are scaled by: the
// adapter_config.json beside them does. InvalidArgument, with the remedy, if by that file they
// compute something else than they would in the job.
absl::Status CheckGivenAdapter(const v1::JobSpec& job, const TensorReader& file);

}  // namespace regatta
