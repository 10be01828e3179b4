// What every gRPC client here needs.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/status.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/base/sync.h"

namespace regatta {

inline constexpr int kMaxMessageBytes = 40 << 20;
// The deadline of a call that carries no tensors.
inline constexpr absl::Duration kCallTimeout = absl::Seconds(30);
// The deadline of a call that carries tensors. A dead or silent peer ends the call sooner, through
// keepalive.
inline constexpr absl::Duration kTransferTimeout = absl::Hours(12);
// Between attempts to reach a server.
inline constexpr absl::Duration kRetryPause = absl::Milliseconds(100);

enum class Traffic { kCalls, kTensors };

// How long a ping may go unanswered. Behind a slow relay, a ping waits for all the tensors that
// were sent before it.
inline int PingTimeoutMilliseconds(Traffic traffic) {
  return traffic == Traffic::kTensors ? 600'000 : 10'000;
}

// Opens a channel with its own connection, so that heartbeats never queue behind tensors. It
// notices a silent peer within 15 s unless it is for tensors, and tries to reconnect at least once
// a second. Except to loopback, it goes through the proxy that grpc_proxy, https_proxy or
// http_proxy names.
std::shared_ptr<grpc::Channel> Dial(const std::string& address, Traffic traffic = Traffic::kCalls);
// Opens a channel for tensors, without a proxy. The server must show exactly this certificate,
// which has the name `name`.
std::shared_ptr<grpc::Channel> DialPinned(const std::string& address,
                                          const std::string& certificate, const std::string& name);

struct Credentials;

// Sets the credentials of every later Dial, which then uses TLS. They must have been resolved. Call
// this before the first Dial.
absl::Status DialAs(const Credentials& credentials);

// A failed call's message, with the remedy if TLS or a proxy may be the cause.
std::string ExplainFailure(const absl::Status& status);

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout);

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// Whether the call may never have reached its server, or the answer may never have reached us.
bool IsConnectionError(const absl::Status& status);
// Whether the error may go away by itself. That is true of a connection error, and of a token that
// has ended, whose file may soon hold the next one.
inline bool MayPass(const absl::Status& status) {
  return IsConnectionError(status) || absl::IsUnauthenticated(status);
}

// Ends a call whose responses were read with the result `received`. The server's own error, which
// cuts a stream short, says more than the reader's.
template <template <typename> typename Reader, typename Response>
absl::Status FinishReading(grpc::ClientContext& context, Reader<Response>& reader,
                           const absl::Status& received) {
  // Cancelling a stream that has ended would lose that error.
  if (Response more; !received.ok() && reader.Read(&more)) context.TryCancel();
  const absl::Status served = FromGrpc(reader.Finish());
  return served.ok() || (absl::IsCancelled(served) && !received.ok()) ? received : served;
}

// Lets one thread end the calls that another makes, one after the other.
class Canceller {
 public:
  // A context that `canceller` can cancel for as long as it lives.
  class Call {
   public:
    explicit Call(Canceller& canceller, absl::Duration timeout = absl::InfiniteDuration());
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

    grpc::ClientContext* context() { return &context_; }

   private:
    Canceller& canceller_;
    grpc::ClientContext context_;
  };

  // Ends the current call and every later one.
  void Cancel();
  bool cancelled() const { return cancelled_.raised(); }
  // Sleeps for `pause`. False, at once, if cancelled.
  bool Pause(absl::Duration pause) const { return !cancelled_.Await(pause); }

 private:
  Latch cancelled_;
  Mutex mu_;
  grpc::ClientContext* current_ ABSL_GUARDED_BY(mu_) = nullptr;
};

// Keeps gRPC's own logging, which repeats what we report, off the terminal, and has it look names
// up as other programs do. Call it before any other thread starts.
void PrepareGrpc();

}  // namespace regatta
