#pragma once

#include <string_view>

namespace regatta {

// From now on, a separate thread writes whatever goes to std::cerr or to WriteToStderr, so a reader
// that stalls stops nothing. Once a megabyte is waiting, further lines are dropped, and a warning
// later says how many. Call this before any other thread starts.
void DetachStderr();

void WriteToStderr(std::string_view text);

// Waits until all waiting text is written, or until stderr's reader has taken nothing for a second.
void FlushStderr();

}  // namespace regatta
