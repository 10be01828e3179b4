// What a job's submitter is told of Python code that has failed.
#pragma once

#include <string>
#include <vector>

#include "regatta/internal/host.pb.h"

namespace regatta {

struct Told {
  v1::TaskFailure failure;
  // For the job's log.
  std::vector<std::string> lines;
};

// With `withheld`, no text of the site's own leaves: a script gives its exception's type and line,
// and an external model its lines of code too.
Told TellException(const internal::Failure& raised, const v1::JobSpec& job, bool withheld);

// For a script that has ended by itself, with this wait status. `stage` is where it had got to.
std::string TellExit(int wait_status, std::string_view stage);

// ", in step at train.py:12" for the innermost of a stack's calls that is in the user's code. Empty
// if none.
std::string PlaceInStack(const std::vector<std::string>& stack);

}  // namespace regatta
