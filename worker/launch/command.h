#pragma once

#include "regatta/internal/launch.pb.h"

namespace regatta {

// `worker launch`, with the arguments from "launch" on. Unless it fails, the process becomes a
// trainer, with LaunchSignals blocked. If a script has started the process, this calls
// `host_script` instead, with the script's socket.
int Launch(int argc, char** argv, void (*host_script)(const internal::LaunchOrder&, int socket));

}  // namespace regatta
