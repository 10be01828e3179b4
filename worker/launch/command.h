#pragma once

#include <csignal>

namespace regatta {

// `worker launch`, with the arguments from "launch" on. Unless it fails, the process becomes a
// trainer, with the signals below blocked.
int Launch(int argc, char** argv);

// Those on which a launch checkpoints and exits.
sigset_t LaunchSignals();

}  // namespace regatta
