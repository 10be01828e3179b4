#include "worker/host/failures.h"

#include <sys/wait.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/process.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {

Told TellException(const internal::Failure& raised, const v1::JobSpec& job, bool withheld) {
  Told told;
  const std::string& what = withheld ? raised.bare_text() : raised.text();
  told.failure.set_error(IsScript(job) && !raised.line().empty()
                             ? absl::StrCat("at ", raised.line(), ": ", Printable(what, 1500))
                             : what);
  if (job.model().script().has_path() && what.starts_with("ModuleNotFoundError"))
    absl::StrAppend(
        told.failure.mutable_error(),
        ". Install it on the worker, or if it is your own, list it in model.script.files");
  if (job.model().has_flower() && what.starts_with("ModuleNotFoundError"))
    absl::StrAppend(told.failure.mutable_error(), ". Install the app's dependencies on the worker");
  told.failure.set_permanent(raised.permanent());
  told.failure.set_transient(raised.transient());
  // A script has already printed its traceback.
  if (IsScript(job)) return told;
  for (const std::string& line : withheld ? raised.bare_traceback() : raised.traceback())
    told.lines.push_back(Printable(line));
  return told;
}

std::string TellExit(int wait_status, std::string_view stage) {
  std::string how = "the script " + DescribeExit(wait_status);
  if (WIFSIGNALED(wait_status) && WTERMSIG(wait_status) == SIGKILL)
    return how + ". If it ran out of memory, lower batch_size or use run.micro_batches";
  return stage.empty() ? how : absl::StrCat(how, " ", stage);
}

std::string PlaceInStack(const std::vector<std::string>& stack) {
  // Each call looks like: File "/home/ada/train.py", line 12 in step
  for (const std::string& call : stack) {
    const std::vector<std::string_view> parts = absl::StrSplit(call, absl::MaxSplits('"', 2));
    if (parts.size() < 3 || absl::StrContains(parts[1], "/lib/python") ||
        absl::StrContains(parts[1], "/regatta/_") || parts[1].starts_with('<')) {
      continue;
    }
    const std::vector<std::string_view> words = absl::StrSplit(parts[2], ' ');
    if (words.size() < 5) continue;
    return absl::StrCat(", in ", words[4], " at ", Path(parts[1]).filename().string(), ":",
                        words[2]);
  }
  return "";
}

}  // namespace regatta
