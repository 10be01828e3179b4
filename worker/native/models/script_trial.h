#pragma once

#include "absl/status/status.h"
#include "worker/native/models/script_caller.h"

namespace regatta {

// A module does not say what it takes, so a copy is tried before anything is trained. Sets the
// habits of `call`. FailedPrecondition if the module cannot train as it would in PyTorch.
absl::Status TryScript(ScriptCaller& call, const ModelContext& context);

}  // namespace regatta
