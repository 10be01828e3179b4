#pragma once

namespace regatta {

// `worker check`. Gives the exit code.
int Check(int argc, char** argv);

}  // namespace regatta
