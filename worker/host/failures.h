// What a job's submitter is told when Python code has failed.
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

// Reports an exception. With `withheld`, no text that may quote data leaves the site: a script
// gives only its exception's type and line, and an external model gives its lines of code too.
Told TellException(const internal::Failure& raised, const v1::JobSpec& job, bool withheld);

// The message for a script that has ended by itself with this wait status. `stage` says how far the
// script had got.
std::string TellExit(int wait_status, std::string_view stage);

// Describes the innermost call of `stack` that is in the user's code, as in ", in step at
// train.py:12". Empty if there is none.
std::string PlaceInStack(const std::vector<std::string>& stack);

}  // namespace regatta
