// Which tensors a worker may send. Each check gives InvalidArgument, naming what is wrong.
#pragma once

#include "absl/status/status.h"
#include "common/job/plan.h"
#include "common/tensor/layout.h"

namespace regatta {

// Starting weights set the job's layout. Frozen tensors come after those that travel, then in a
// mesh the outer optimiser's state, and attachments last.
absl::Status CheckStartLayout(const Plan& plan, Layout layout);

// An update or a checkpoint has the `expected` layout. But in a mesh, the user's own code describes
// its INNER_STATE tensors afresh each time, and they need only be U8.
absl::Status CheckLaterLayout(const Plan& plan, Layout expected, Layout layout);

// The files that a script wrote for the results.
absl::Status CheckOutputLayout(const Layout& layout);

// Takes the shard's state off the end of an update's layout.
absl::Status TakeShardState(Layout& layout);

}  // namespace regatta
