#include "common/base/detached_stderr.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/log.h"
#include "common/base/sync.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxWaitingBytes = 1 << 20;
// A pipe takes this much at once, so the lines of processes that share one are not mixed.
constexpr size_t kPieceBytes = 4096;

class StderrQueue final : public std::streambuf {
 public:
  void Add(std::string_view text) {
    const Lock lock(mu_);
    if (waiting_.size() > kMaxWaitingBytes) {
      dropped_ += std::ranges::count(text, '\n');
      return;
    }
    waiting_ += text;
    added_.WakeOne();
  }

  void Flush() {
    Lock lock(mu_);
    for (uint64_t seen = pieces_ - 1; !waiting_.empty() && seen != pieces_;) {
      seen = pieces_;
      lock.Wait(written_, absl::Seconds(1));
    }
  }

  [[noreturn]] void Run() {
    for (size_t done = 0;;) {
      const std::string piece = Next(done);
      const ssize_t put = write(STDERR_FILENO, piece.data(), piece.size());
      const bool later = put < 0 && (errno == EAGAIN || errno == EINTR);
      if (pollfd room{.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0}; later)
        poll(&room, 1, -1);
      // After any other error, nobody will ever read it.
      done = put >= 0 ? put : later ? 0 : piece.size();
      if (const size_t dropped = TakeDropped(); dropped > 0)
        LogWarning("the log was not being read, so it lacks ", Counted(dropped, "line"));
    }
  }

 private:
  std::streamsize xsputn(const char* text, std::streamsize size) override {
    Add({text, static_cast<size_t>(size)});
    return size;
  }
  int_type overflow(int_type c) override {
    if (c != traits_type::eof()) Add(std::string(1, traits_type::to_char_type(c)));
    return traits_type::not_eof(c);
  }

  // Forgets the `done` bytes that have been written, and waits for more.
  std::string Next(size_t done) {
    Lock lock(mu_);
    waiting_.erase(0, done);
    ++pieces_;
    written_.WakeAll();
    while (waiting_.empty()) lock.Wait(added_, absl::Hours(1));
    const size_t last_line_end = waiting_.rfind('\n', kPieceBytes - 1);
    return waiting_.substr(0, last_line_end == std::string::npos ? kPieceBytes : last_line_end + 1);
  }

  size_t TakeDropped() {
    const Lock lock(mu_);
    return waiting_.size() < kMaxWaitingBytes / 2 ? std::exchange(dropped_, 0) : 0;
  }

  Mutex mu_;
  Condition added_;
  Condition written_;
  // The text that waits to be written. It begins with the piece that is being written now.
  std::string waiting_ ABSL_GUARDED_BY(mu_);
  uint64_t pieces_ ABSL_GUARDED_BY(mu_) = 0;
  size_t dropped_ ABSL_GUARDED_BY(mu_) = 0;
};

// It lives as long as the process.
std::atomic<StderrQueue*> stderr_queue = nullptr;

}  // namespace

void DetachStderr() {
  if (stderr_queue != nullptr) return;
  stderr_queue = new StderrQueue;
  std::cerr.rdbuf(stderr_queue);
  // Each write to std::cerr would first wait for stdout's reader.
  std::cerr.tie(nullptr);
  // The thread inherits this mask, and so takes none of the process's signals.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([] { stderr_queue.load()->Run(); }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void WriteToStderr(std::string_view text) {
  if (StderrQueue* queue = stderr_queue) return queue->Add(text);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

void FlushStderr() {
  if (StderrQueue* queue = stderr_queue) queue->Flush();
}

}  // namespace regatta
