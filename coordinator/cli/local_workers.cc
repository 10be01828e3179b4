#include "coordinator/cli/local_workers.h"

#include <poll.h>
#include <sys/wait.h>

#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr int kMaxFailures = 3;
constexpr absl::Duration kExitPatience = absl::Seconds(2);
// The file descriptor under which a worker gets the caller's socket.
constexpr int kCallerDescriptor = 3;

// What is sent on the socket is for the worker, so it is never read here.
bool HasHungUp(int socket) {
  pollfd wanted{.fd = socket, .events = POLLRDHUP, .revents = 0};
  return poll(&wanted, 1, 0) > 0;
}

}  // namespace

LocalWorkers::LocalWorkers(const v1::JobSpec& spec, const Options& options)
    : caller_(options.caller) {
  const v1::Workers& wanted = spec.workers();
  // Ids sort in the order of their slots.
  const auto digits = static_cast<int>(absl::StrCat(SeatsOf(spec) - 1).size());
  for (int i = 0; std::cmp_less(i, SeatsOf(spec)); ++i) {
    Slot& slot = slots_.emplace_back();
    slot.id = wanted.ids().empty() ? absl::StrFormat("worker-%0*d", digits, i) : wanted.ids(i);
    slot.options.own_group = true;
    // These would be meant for another cluster, or for this process's own supervisor.
    slot.options.environment = {
        "REGATTA_CREDENTIALS=", "REGATTA_TLS_CA=", "REGATTA_TLS_CERT=",  "REGATTA_TLS_KEY=",
        "REGATTA_TOKEN_FILE=",  "NOTIFY_SOCKET=",  "REGATTA_INSECURE=0", "REGATTA_OPEN_MESH=0"};
    slot.options.command = {ProgramFolder() / "worker",
                            "--coordinator=" + options.coordinator,
                            "--id=" + slot.id,
                            absl::StrCat("--local-rank=", i),
                            absl::StrCat("--threads=", options.threads),
                            "--data-dir=" + options.data_dir.string(),
                            "--state-dir=" + (options.state_dir / slot.id).string(),
                            "--listen=127.0.0.1:0",
                            "--http=127.0.0.1:0",
                            "--advertise=127.0.0.1",
                            "--min-rows=0",
                            "--lend-hub-login",
                            "--allow-any-path",
                            "--allow-torchscript",
                            "--quiet"};
    if (!options.device.empty()) slot.options.command.push_back("--device=" + options.device);
    if (options.plain) slot.options.command.emplace_back("--plain");
    if (caller_) {
      slot.options.descriptors = {{*caller_, kCallerDescriptor}};
      slot.options.command.push_back(absl::StrCat("--caller=", kCallerDescriptor));
    } else if (IsScript(spec)) {
      slot.options.command.emplace_back("--allow-scripts");
      slot.options.command.push_back("--script-dir=" + options.script_dir.string());
      if (!options.python.empty()) slot.options.command.push_back("--python=" + options.python);
    }
    for (const auto& [key, value] : wanted.labels()) {
      slot.options.command.push_back(absl::StrCat("--label=", key, "=", value));
    }
  }
}

std::vector<std::string> LocalWorkers::ids() const {
  std::vector<std::string> ids;
  ids.reserve(slots_.size());
  for (const Slot& slot : slots_) ids.push_back(slot.id);
  return ids;
}

// A worker that is asked to go waits for its trainer to end; one that is killed cannot.
LocalWorkers::~LocalWorkers() {
  std::erase_if(slots_, [](const Slot& slot) { return slot.child == nullptr; });
  // The second signal ends its task.
  for (const int signal : {SIGTERM, SIGINT}) {
    for (const Slot& slot : slots_) slot.child->Signal(signal);
  }
  const absl::Time give_up = MonotonicNow() + kExitPatience;
  for (const Slot& slot : slots_) slot.child->Await(give_up - MonotonicNow());
}

absl::Status LocalWorkers::Tend(bool starting) {
  if (caller_ && HasHungUp(*caller_)) return absl::AbortedError("the script has ended early.");
  for (Slot& slot : slots_) {
    if (slot.child != nullptr) {
      const std::optional<int> status = slot.child->Await(absl::ZeroDuration());
      if (!status) continue;
      if (caller_) return absl::AbortedError("the script's worker " + DescribeExit(*status) + ".");
      const bool killed = WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
      const bool own_fault = *status != 0 && !killed;
      const bool misused = WIFEXITED(*status) && WEXITSTATUS(*status) == kExitUsage;
      if (misused || (own_fault && (starting || ++slot.failures == kMaxFailures))) {
        return absl::InternalError(
            absl::StrCat("worker ", slot.id, " ", DescribeExit(*status), "."));
      }
    }
    ASSIGN_OR_RETURN(slot.child, Child::Start(slot.options));
  }
  return absl::OkStatus();
}

}  // namespace regatta
