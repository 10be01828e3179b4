#pragma once

#include <string_view>

namespace regatta {

// From now on, what goes to std::cerr or to WriteToStderr is written by a thread of its own, so a
// reader that stalls stops nothing. Past a megabyte that waits, lines are dropped, and then counted
// in one. Call it before any other thread starts.
void DetachStderr();

void WriteToStderr(std::string_view text);

// Waits until all of it is written, or its reader has taken nothing for a second.
void FlushStderr();

}  // namespace regatta
