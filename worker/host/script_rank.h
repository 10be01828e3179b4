#pragma once

#include "regatta/internal/launch.pb.h"

namespace regatta {

// The life of the `worker launch` that a script has started: it is the host of that script, as one
// rank of a launch. The script has introduced itself on `socket`.
[[noreturn]] void HostLaunchedScript(const internal::LaunchOrder& order, int socket);

}  // namespace regatta
