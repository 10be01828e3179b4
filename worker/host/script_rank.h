#pragma once

#include "regatta/internal/launch.pb.h"

namespace regatta {

// The main function of a `worker launch` that a script has started. The process is that script's
// host, and one rank of a launch. The script has introduced itself on `socket`.
[[noreturn]] void HostLaunchedScript(const internal::LaunchOrder& order, int socket);

}  // namespace regatta
