#include "common/rpc/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <cstdlib>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/time/clock.h"

namespace regatta {

std::shared_ptr<grpc::Channel> Dial(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // gRPC would otherwise keep a copy of what it sends, to retry with. We retry ourselves.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, this one limits how long a connection attempt may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 10000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(),
                                   arguments);
}

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout) {
  if (timeout != absl::InfiniteDuration()) {
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  }
}

bool IsConnectionError(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

Canceller::Call::Call(Canceller& canceller, absl::Duration timeout) : canceller_(canceller) {
  SetTimeout(context_, timeout);
  const Lock lock(canceller_.mu_);
  canceller_.current_ = &context_;
  if (canceller_.cancelled()) context_.TryCancel();
}

Canceller::Call::~Call() {
  const Lock lock(canceller_.mu_);
  canceller_.current_ = nullptr;
}

void Canceller::Cancel() {
  const Lock lock(mu_);
  cancelled_.Raise();
  if (current_ != nullptr) current_->TryCancel();
}

void QuietenGrpc() {
  absl::InitializeLog();
  const bool wanted = std::getenv("GRPC_VERBOSITY") != nullptr;
  absl::SetStderrThreshold(wanted ? absl::LogSeverityAtLeast::kInfo
                                  : absl::LogSeverityAtLeast::kFatal);
}

}  // namespace regatta
