#pragma once

namespace regatta {

// `worker tokenize`, with that word as argv[0]. Gives the exit code.
int Tokenize(int argc, char** argv);

}  // namespace regatta
