#pragma once

#include "common/results/attachments.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/workload.h"

namespace regatta {

// The files that the job's results need from a worker beside the model. A TorchScript module itself
// is not among them.
absl::StatusOr<Attachments> AttachmentsOf(const Workload& workload);

// The tensors, and then the attachments.
Bundle Attach(Bundle tensors, const Attachments& attachments);

}  // namespace regatta
