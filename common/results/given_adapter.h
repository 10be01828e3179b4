#pragma once

#include "absl/status/status.h"
#include "common/base/file.h"
#include "common/tensor/tensor_file.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// Checks an adapter that is given as the job's `init_from`. Its tensors do not say what they are
// scaled by, but the adapter_config.json beside them does. InvalidArgument, with the remedy, if by
// that file they compute something different from what they would in the job.
absl::Status CheckGivenAdapter(const v1::JobSpec& job, const TensorReader& file);

}  // namespace regatta
