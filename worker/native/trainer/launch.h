#pragma once

namespace regatta {

// The main function of the trainer that `worker launch` has become. `descriptor` is the number of
// the open file that holds its LaunchOrder.
[[noreturn]] void RunNativeRank(const char* descriptor);

}  // namespace regatta
