#pragma once

namespace regatta {

// The trainer's part in `worker describe`. `descriptor` is the number of an open file that holds a
// DescribeOrder. Gives the exit code.
int RunDescription(const char* descriptor);

}  // namespace regatta
