#include "common/rpc/listeners.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/rpc/client.h"
#include "common/rpc/health_service.h"

namespace regatta {
namespace {

// Per round trip: 80 MiB/s from a worker that is 100 ms away.
constexpr int kReceiveWindowBytes = 8 << 20;

}  // namespace

void ListenOptions::AddTo(Command& command) {
  command.AddSetting("--listen", &listen, "HOST:PORT for gRPC. Port 0 picks a free one")
      .AddSetting("--http", &http, "HOST:PORT for /metrics, /healthz and /readyz")
      .AddSetting("--insecure", &insecure, "Allow addresses other than loopback");
}

absl::Status ListenOptions::Check() const {
  RETURN_IF_ERROR(ParseListenAddress("--listen", listen, insecure).status());
  return ParseListenAddress("--http", http, insecure).status();
}

Listeners::Listeners() : health_(MakeHealthService()) {}

absl::StatusOr<std::unique_ptr<Listeners>> Listeners::Start(
    const ListenOptions& options, const std::vector<grpc::Service*>& services,
    const Probes& probes) {
  std::unique_ptr<Listeners> self(new Listeners);
  Address& address = self->address_;
  ASSIGN_OR_RETURN(address, ParseListenAddress("--listen", options.listen, options.insecure));
  ASSIGN_OR_RETURN(const Address http,
                   ParseListenAddress("--http", options.http, options.insecure));
  // The name has two addresses, and gRPC would be content to get the port on one of them.
  if (address.host == "localhost") address.host = "127.0.0.1";

  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10000);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", 10000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  // Left to itself, gRPC lets each upload run some 60 MiB ahead of the disk.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kReceiveWindowBytes);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  int port = 0;
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(self->health_.get());
  for (grpc::Service* service : services) builder.RegisterService(service);
  self->grpc_ = builder.BuildAndStart();
  if (self->grpc_ == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", address.ToString(),
                                               ": the port is taken, or the address is not this "
                                               "machine's. Choose another with --listen."));
  }
  address.port = port;
  ASSIGN_OR_RETURN(self->http_, HttpServer::Start(http, probes));
  LogInfo("listening on ", address.ToString(), ", http on ", self->http_->address().ToString());
  return self;
}

Listeners::~Listeners() {
  if (grpc_ != nullptr) grpc_->Shutdown(std::chrono::system_clock::now());
}

std::string Listeners::LocalAddress() const {
  const bool any = address_.host == "0.0.0.0" || address_.host == "::";
  return Address{any ? "localhost" : address_.host, address_.port}.ToString();
}

}  // namespace regatta
