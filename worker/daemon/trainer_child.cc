#include "worker/daemon/trainer_child.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <limits>

#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxLineBytes = 2000;

// NAME=VALUE entries. The math libraries size their thread pools as they load.
std::vector<std::string> ThreadSettings(const internal::TrainerConfig& config) {
  return {absl::StrCat("OMP_NUM_THREADS=", config.threads()),
          absl::StrCat("MKL_NUM_THREADS=", config.threads())};
}

std::vector<std::string> TrainerEnvironment(const internal::TrainerConfig& config,
                                            absl::Duration stall) {
  // c10d parses the timeout as an int.
  const int64_t join_seconds =
      std::clamp<int64_t>(absl::ToInt64Seconds(stall), 1, std::numeric_limits<int>::max());
  std::vector<std::string> entries = {
      // By default, c10d ends the whole process when NCCL loses a peer. We abort the group.
      "TORCH_NCCL_ASYNC_ERROR_HANDLING=0", "TORCH_NCCL_ENABLE_MONITORING=0",
      "TORCH_NCCL_RETHROW_CUDA_ERRORS=0", "TORCH_NCCL_DUMP_ON_TIMEOUT=0",
      "TORCH_NCCL_PROPAGATE_ERROR=0",
      // After a failure, c10d's watchdog would sleep for a minute, even with no dump to wait for.
      "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=0",
      // How long the ranks may take to join a communicator.
      absl::StrCat("TORCH_NCCL_NONBLOCKING_TIMEOUT=", join_seconds)};
  std::ranges::copy(ThreadSettings(config), std::back_inserter(entries));
  std::ranges::copy(TrainerLibraryEnvironment(), std::back_inserter(entries));
  return entries;
}

}  // namespace

Path TrainerProgram() { return (ProgramFolder() / "../libexec/trainer").lexically_normal(); }

std::vector<std::string> TrainerLibraryEnvironment() {
  const char* folders = std::getenv("REGATTA_TRAINER_LIBRARIES");
  if (folders == nullptr || *folders == '\0') return {};
  std::string entry = absl::StrCat("LD_LIBRARY_PATH=", folders);
  const char* others = std::getenv("LD_LIBRARY_PATH");
  if (others != nullptr && *others != '\0') absl::StrAppend(&entry, ":", others);
  return {entry};
}

absl::Status BecomeTrainer(const char* role, const internal::TrainerConfig& config,
                           const google::protobuf::Message& order, absl::Duration stall) {
  for (const std::string& entry : TrainerEnvironment(config, stall)) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    setenv(parts.first.c_str(), parts.second.c_str(), /*replace=*/1);
  }
  const Path program = TrainerProgram();
  const Descriptor file(memfd_create("order", 0));
  if (order.SerializeToFileDescriptor(file.get()) && lseek(file.get(), 0, SEEK_SET) == 0) {
    execl(program.c_str(), program.c_str(), role, absl::StrCat(file.get()).c_str(), nullptr);
  }
  return FileError(errno, "start", program);
}

absl::StatusOr<TrainerChild> TrainerChild::Start(const std::vector<std::string>& arguments,
                                                 const internal::TrainerConfig& config,
                                                 absl::Duration stall) {
  std::vector<std::string> command = {TrainerProgram()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return Spawn({.command = command, .environment = TrainerEnvironment(config, stall)});
}

absl::StatusOr<TrainerChild> TrainerChild::StartHost(const internal::TrainerConfig& config,
                                                     int caller) {
  ChildOptions options{.command = {ProgramFolder() / "worker", "host"},
                       .environment = ThreadSettings(config),
                       .own_group = true};
  if (caller >= 0) options.descriptors.emplace_back(caller, kCallerSocket);
  ASSIGN_OR_RETURN(TrainerChild host, Spawn(std::move(options)));
  host.host_ = true;
  return host;
}

absl::StatusOr<TrainerChild> TrainerChild::Spawn(ChildOptions options) {
  std::array<int, 2> sockets = {-1, -1};
  std::array<int, 2> pipe = {-1, -1};
  const bool made = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) == 0 &&
                    pipe2(pipe.data(), O_CLOEXEC) == 0 && fcntl(pipe[0], F_SETFL, O_NONBLOCK) == 0;
  Descriptor socket(sockets[0]);
  Descriptor output(pipe[0]);
  const Descriptor their_socket(sockets[1]);
  const Descriptor their_output(pipe[1]);
  if (!made) return FileError(errno, "start", options.command[0]);
  options.descriptors.insert(options.descriptors.begin(), {{their_output.get(), STDOUT_FILENO},
                                                           {their_output.get(), STDERR_FILENO},
                                                           {their_socket.get(), kTrainerSocket}});
  ASSIGN_OR_RETURN(std::unique_ptr<Child> child, Child::Start(options));
  return TrainerChild(std::move(child), std::move(socket), std::move(output));
}

std::vector<std::string> TrainerChild::ReadOutput() {
  std::vector<std::string> lines;
  std::array<char, 1 << 16> buffer{};
  const ssize_t got = read(output_.get(), buffer.data(), buffer.size());
  for (const char c : std::string_view(buffer.data(), std::max<ssize_t>(got, 0))) {
    // A progress bar redraws its line after each carriage return. Only the last drawing is kept.
    if (c != '\n' && partial_line_.ends_with('\r')) partial_line_.clear();
    if (c == '\n' && partial_line_.ends_with('\r')) partial_line_.pop_back();
    if (c != '\n' && partial_line_.size() < kMaxLineBytes) partial_line_ += c;
    if (c != '\n' || partial_line_.empty()) continue;
    lines.push_back(last_line_ = Printable(std::exchange(partial_line_, "")));
  }
  return lines;
}

std::string TrainerChild::DescribeEnd() {
  const std::optional<int> status = AwaitEnd();
  const std::string who = host_ ? "the script's host " : "the trainer ";
  if (!status) return who + "hung while exiting";
  std::string how = who + DescribeExit(*status);
  // A host's last line may be the script's output, which must stay at the site.
  if (host_) return how;
  // The last line of a killed process does not explain its end.
  const bool killed = WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
  return killed || last_line_.empty() ? how
                                      : absl::StrCat(how, ". Its last line was: ", last_line_);
}

}  // namespace regatta
