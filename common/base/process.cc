#include "common/base/process.h"

#include <fcntl.h>
#include <poll.h>
#include <pwd.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/base/detached_stderr.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace regatta {
namespace {

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> EnvironmentWith(const std::vector<std::string>& overrides) {
  std::vector<std::string> all = overrides;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "=") + 1);
    const auto sets_it = [&](const std::string& own) { return own.starts_with(name); };
    if (std::ranges::none_of(overrides, sets_it)) all.emplace_back(*entry);
  }
  return all;
}

// Runs between fork and exec, so it makes system calls only. Returns only on failure.
void BecomeChild(const ChildOptions& options, pid_t parent, char** arguments, char** environment) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) return;
  if (options.own_group) setpgid(0, 0);
  for (const auto& [ours, theirs] : options.descriptors) {
    if ((ours == theirs ? fcntl(ours, F_SETFD, 0) : dup2(ours, theirs)) < 0) return;
  }
  if (!options.working_folder.empty() && chdir(options.working_folder.c_str()) != 0) return;
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvpe(arguments[0], arguments, environment);
}

// The errno with which `child` failed to become its program, or 0. A child that is stopped on the
// way, or stuck on a dead mount, is not waited for: its owner watches it like any other, and a
// later failure shows as its exit.
int AwaitExec(pid_t child, const Descriptor& failure) {
  constexpr int kStepMilliseconds = 50;
  constexpr int kSteps = 200;
  pollfd wanted{.fd = failure.get(), .events = POLLIN, .revents = 0};
  for (int step = 0; step < kSteps; ++step) {
    if (poll(&wanted, 1, kStepMilliseconds) > 0) {
      int error = 0;
      return read(failure.get(), &error, sizeof error) > 0 ? error : 0;
    }
    if (StateOfProcess(child) == 'T') break;
  }
  return 0;
}

void RaiseLimits() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // Since Linux 6.17 a process's sleeping threads share as few as 16 lists, and every wake-up
  // walks one. Older kernels refuse the call, and older headers lack its names.
  constexpr int kFutexHash = 78;
  constexpr unsigned long kSetSlots = 1;
  prctl(kFutexHash, kSetSlots, 4096UL, 0UL, 0UL);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Child>> Child::Start(const ChildOptions& options) {
  const std::vector<std::string> variables = EnvironmentWith(options.environment);
  std::vector<char*> arguments = Pointers(options.command);
  std::vector<char*> environment = Pointers(variables);
  // The child writes its errno here. A successful exec closes the pipe instead.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return FileError(errno, "start", options.command[0]);
  const Descriptor failure(ends[0]);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  int error = errno;
  if (pid == 0) {
    BecomeChild(options, parent, arguments.data(), environment.data());
    error = errno;
    _exit(write(ends[1], &error, sizeof error) > 0 ? 127 : 126);
  }
  close(ends[1]);
  if (pid < 0) return FileError(error, "start", options.command[0]);
  std::unique_ptr<Child> child(new Child(pid, options.own_group));
  error = AwaitExec(pid, failure);
  if (error != 0) return FileError(error, "start", options.command[0]);
  return child;
}

Child::~Child() {
  // The group's number is not given out again while any of its members is left.
  if (leads_group_) kill(-pid_, SIGKILL);
  if (status_.has_value()) return;
  kill(pid_, SIGKILL);
  // A process that is stuck in a driver or on a dead mount dies only once that call returns.
  if (!Await(absl::Seconds(2))) std::thread([pid = pid_] { waitpid(pid, nullptr, 0); }).detach();
}

std::optional<int> Child::Await(absl::Duration limit) {
  constexpr absl::Duration kStep = absl::Milliseconds(2);
  for (; !status_.has_value(); limit -= kStep) {
    int status = 0;
    if (waitpid(pid_, &status, WNOHANG) == pid_) {
      status_ = status;
    } else if (limit <= absl::ZeroDuration()) {
      break;
    } else {
      absl::SleepFor(kStep);
    }
  }
  return status_;
}

void Child::Signal(int signal) const {
  if (!status_.has_value()) kill(pid_, signal);
}

bool Child::IsWorking() {
  const std::string stat = ReadWholeFile(absl::StrCat("/proc/", pid_, "/stat"), 4096).value_or("");
  // After the name come the state, six other fields, four counts of page faults and two times.
  const std::vector<std::string_view> fields =
      absl::StrSplit(std::string_view(stat).substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
  if (fields.size() < 13) return true;
  const std::string usage =
      absl::StrCat(fields[7], " ", fields[9], " ", fields[11], " ", fields[12]);
  const bool advanced = usage != usage_;
  usage_ = usage;
  return advanced || fields[0] == "R" || fields[0] == "D";
}

char StateOfProcess(pid_t pid) {
  const absl::StatusOr<std::string> stat =
      ReadWholeFile(absl::StrCat("/proc/", pid, "/stat"), 4096);
  if (!stat.ok()) return kill(pid, 0) == 0 ? 'S' : 'X';
  const size_t state = stat->rfind(')') + 2;
  return state < stat->size() ? (*stat)[state] : 'X';
}

std::string DescribeExit(int wait_status) {
  if (WIFEXITED(wait_status)) return absl::StrCat("exited with code ", WEXITSTATUS(wait_status));
  return absl::StrCat("was killed by signal ", WTERMSIG(wait_status), " (",
                      strsignal(WTERMSIG(wait_status)), ")");
}

void FlushAndExit(int code) {
  FlushStderr();
  std::cout.flush();
  std::fflush(nullptr);
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();
#endif
  _exit(code);
}

Path ProgramFolder() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string UserName() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> strings{};
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? entry.pw_name : absl::StrCat("uid-", geteuid());
}

unsigned UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1U, std::thread::hardware_concurrency());
}

StopSignals::StopSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  // A shell starts background jobs with SIGINT ignored, which would discard it.
  std::signal(SIGINT, SIG_DFL);
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stops, nullptr);
  fd_ = Descriptor(signalfd(-1, &stops, SFD_CLOEXEC | SFD_NONBLOCK));
  RaiseLimits();
  DetachStderr();
}

int StopSignals::Await(absl::Duration limit) {
  pollfd wanted{.fd = fd_.get(), .events = POLLIN, .revents = 0};
  poll(&wanted, 1, static_cast<int>(absl::ToInt64Milliseconds(limit)));
  signalfd_siginfo info{};
  return read(fd_.get(), &info, sizeof info) > 0 ? static_cast<int>(info.ssi_signo) : 0;
}

void StopSignals::AwaitStop() {
  while (Await(absl::Hours(1)) == 0) {
  }
}

}  // namespace regatta
