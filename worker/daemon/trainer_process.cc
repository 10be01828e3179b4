#include "worker/daemon/trainer_process.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include <sys/mman.h>
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxLineBytes = 2000;

}  // namespace

Path TrainerProgram() { return (ProgramFolder() / "../libexec/trainer").lexically_normal(); }

std::vector<std::string> TrainerEnvironment(const internal::TrainerConfig& config) {
  // The math libraries size their thread pools as they load.
  return {absl::StrCat("OMP_NUM_THREADS=", config.threads()),
          absl::StrCat("MKL_NUM_THREADS=", config.threads()),
          // By default, c10d ends the whole process when NCCL loses a peer. We abort the group.
          "TORCH_NCCL_ASYNC_ERROR_HANDLING=0", "TORCH_NCCL_ENABLE_MONITORING=0",
          "TORCH_NCCL_RETHROW_CUDA_ERRORS=0", "TORCH_NCCL_DUMP_ON_TIMEOUT=0",
          "TORCH_NCCL_PROPAGATE_ERROR=0",
          // In seconds, for the ranks to join a communicator.
          "TORCH_NCCL_NONBLOCKING_TIMEOUT=300"};
}

absl::Status BecomeTrainer(const char* role, const internal::TrainerConfig& config,
                           const google::protobuf::Message& order) {
  for (const std::string& entry : TrainerEnvironment(config)) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(entry, '=');
    setenv(parts.first.c_str(), parts.second.c_str(), /*replace=*/1);
  }
  const Path program = TrainerProgram();
  const Descriptor file(memfd_create("order", 0));
  if (order.SerializeToFileDescriptor(file.get()) && lseek(file.get(), 0, SEEK_SET) == 0) {
    execl(program.c_str(), program.c_str(), role, absl::StrCat(file.get()).c_str(), nullptr);
  }
  return FileError(errno, "start", program);
}

TrainerProcess::TrainerProcess(std::unique_ptr<Child> child, Descriptor socket, Descriptor output,
                               absl::Time now)
    : child_(std::move(child)),
      socket_(std::move(socket)),
      output_(std::move(output)),
      watchdog_(now) {
  pulse_.set_phase("starting");
}

absl::StatusOr<std::unique_ptr<TrainerProcess>> TrainerProcess::Start(
    const internal::TrainerConfig& config, absl::Time now) {
  const Path program = TrainerProgram();
  std::array<int, 2> sockets = {-1, -1};
  std::array<int, 2> pipe = {-1, -1};
  const bool made = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) == 0 &&
                    pipe2(pipe.data(), O_CLOEXEC) == 0 && fcntl(pipe[0], F_SETFL, O_NONBLOCK) == 0;
  Descriptor socket(sockets[0]);
  Descriptor output(pipe[0]);
  const Descriptor their_socket(sockets[1]);
  const Descriptor their_output(pipe[1]);
  if (!made) return FileError(errno, "start", program);
  ASSIGN_OR_RETURN(std::unique_ptr<Child> child,
                   Child::Start({.command = {program},
                                 .environment = TrainerEnvironment(config),
                                 .descriptors = {{their_output.get(), STDOUT_FILENO},
                                                 {their_output.get(), STDERR_FILENO},
                                                 {their_socket.get(), kTrainerSocket}}}));
  std::unique_ptr<TrainerProcess> trainer(
      new TrainerProcess(std::move(child), std::move(socket), std::move(output), now));
  trainer->socket_.Send(config);
  return trainer;
}

void TrainerProcess::Send(const v1::Assignment& assignment, const std::string& lighthouse) {
  internal::Order order;
  *order.mutable_assignment() = assignment;
  order.set_lighthouse(lighthouse);
  socket_.Send(order);
}

std::vector<std::string> TrainerProcess::ReadOutput() {
  std::vector<std::string> lines;
  std::array<char, 1 << 16> buffer{};
  const ssize_t got = read(output_.get(), buffer.data(), buffer.size());
  for (const char c : std::string_view(buffer.data(), std::max<ssize_t>(got, 0))) {
    if (c != '\n' && partial_line_.size() < kMaxLineBytes) partial_line_ += c;
    if (c != '\n' || partial_line_.empty()) continue;
    lines.push_back(last_line_ = Printable(std::exchange(partial_line_, "")));
  }
  return lines;
}

std::string TrainerProcess::DescribeEnd() {
  const std::optional<int> status = child_->Await(absl::Seconds(1));
  if (!status) return "the trainer hung while exiting";
  const std::string how = "the trainer " + DescribeExit(*status);
  if (WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL) {
    return how + ". If it ran out of memory, lower micro_batch_size or use fsdp";
  }
  return last_line_.empty() ? how : absl::StrCat(how, ". Its last line was: ", last_line_);
}

TrainerProcess::News TrainerProcess::Poll(bool has_task, Watchdog::Limits limits, absl::Time now) {
  const bool connected = socket_.Pump();
  News news;
  news.output = ReadOutput();
  while (socket_.Receive(pulse_)) {
    watchdog_.OnPulse(pulse_.ticks(), now);
    if (pulse_.has_failure()) news.failure = pulse_.failure();
  }
  if (pulse_.last()) {
    news.end = pulse_.failure().error();
    return news;
  }
  news.end = connected ? watchdog_.Check(has_task, limits, now) : DescribeEnd();
  return news;
}

}  // namespace regatta
