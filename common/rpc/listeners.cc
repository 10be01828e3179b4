#include "common/rpc/listeners.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/passive_listener.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/rpc/client.h"
#include "common/rpc/health_service.h"
#include "common/rpc/sockets.h"

namespace regatta {
namespace {

// What a stream may send per round trip. It allows 80 MiB/s from a worker that is 100 ms away.
constexpr int kReceiveWindowBytes = 8 << 20;
constexpr int kMaxStreamsPerConnection = 128;
// Each open call has a thread.
constexpr int kMaxThreads = 1 << 16;
constexpr int kMaxStrangersThreads = 16;

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Secure(const ListenOptions& options,
                                                                const std::optional<KeyPair>& pair,
                                                                Guard& guard) {
  if (!pair) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(
      options.mutual_tls ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                         : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  ASSIGN_OR_RETURN(tls.pem_root_certs, options.credentials.ReadAuthority());
  tls.pem_key_cert_pairs.push_back({pair->key, pair->certificate});
  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::SslServerCredentials(tls);
  if (guard.enabled()) credentials->SetAuthMetadataProcessor(guard.MakeProcessor());
  return credentials;
}

void SetLimits(grpc::ServerBuilder& builder, bool carries_tensors) {
  const int patience =
      PingTimeoutMilliseconds(carries_tensors ? Traffic::kTensors : Traffic::kCalls);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, patience);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", patience);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  // Left to itself, gRPC lets each upload run some 60 MiB ahead of the disk.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kReceiveWindowBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxStreamsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10000);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
}

// Adds to `probes` the metrics that every server has.
Probes Completed(Probes probes, const std::optional<KeyPair>& pair, const Guard& guard) {
  const absl::StatusOr<absl::Time> expiry = ExpiryOf(pair ? pair->certificate : "");
  probes.collect = [collect = std::move(probes.collect), expiry, &guard](Metrics& metrics) {
    metrics.Add("regatta_build_info", "Always 1.", 1, {{"version", REGATTA_VERSION}});
    if (expiry.ok())
      metrics.Add("regatta_certificate_expiry_timestamp_seconds",
                  "When this server's certificate expires.", absl::ToUnixSeconds(*expiry));
    if (guard.enabled())
      metrics.Add("regatta_auth_refusals_total", "Calls and pages refused for their token.",
                  guard.refusals());
    collect(metrics);
  };
  return probes;
}

}  // namespace

void ListenOptions::AddTo(Command& command) {
  command.AddSetting("--listen", &listen, "HOST:PORT for gRPC. Port 0 picks a free one")
      .AddSetting("--http", &http, "HOST:PORT for /metrics, /healthz and /readyz")
      .AddSetting("--public-metrics", &public_metrics,
                  "Serve /metrics without a token, on any address")
      .AddSetting("--insecure", &insecure,
                  "Admit everyone, on any address, without TLS and tokens");
}

void ListenOptions::AddSecurityTo(Command& command) {
  credentials.AddTo(command, "The list of tokens to accept. It is read again when it changes");
  command.AddSetting("--mutual-tls", &mutual_tls,
                     "Demand of gRPC clients a certificate from --tls-ca");
}

absl::StatusOr<ListenOptions> ListenOptions::Resolve() const {
  ListenOptions found = *this;
  ASSIGN_OR_RETURN(found.credentials, credentials.Resolve(kAcceptedTokensFile));
  const Credentials& files = found.credentials;
  if (files.cert.empty() && !files.token_file.empty()) {
    return absl::InvalidArgumentError(
        "--token-file needs --tls-cert and --tls-key, or tokens would travel in the clear.");
  }
  if (mutual_tls && (files.cert.empty() || files.ca.empty())) {
    return absl::InvalidArgumentError("--mutual-tls needs --tls-cert, --tls-key and --tls-ca.");
  }
  if (!credentials.folder.empty() && files.token_file.empty() && !insecure) {
    return absl::InvalidArgumentError("--credentials: " + credentials.folder +
                                      " has no file `tokens`. A server needs the folder `server`.");
  }
  const bool open = insecure || !files.token_file.empty();
  RETURN_IF_ERROR(ParseListenAddress("--listen", listen, open).status());
  RETURN_IF_ERROR(ParseListenAddress("--http", http, open || public_metrics).status());
  RETURN_IF_ERROR(files.ReadPair().status());
  return found;
}

// A second server, for the connections of other users. It tells them why they get nothing.
class Listeners::Strangers final : public grpc::CallbackGenericService {
 public:
  Strangers(const std::shared_ptr<grpc::ServerCredentials>& credentials, Guard& guard)
      : guard_(guard) {
    grpc::ServerBuilder builder;
    SetLimits(builder, /*carries_tensors=*/false);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxStrangersThreads));
    builder.experimental().AddPassiveListener(credentials, connections_);
    builder.RegisterService(health_.get()).RegisterCallbackGenericService(this);
    server_ = builder.BuildAndStart();
  }
  ~Strangers() override { server_->Shutdown(std::chrono::system_clock::now()); }

  void Take(int connection) { connections_->AcceptConnectedFd(connection).IgnoreError(); }

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    guard_.NoteRefusal("", context->method(), "another user of this machine called");
    struct Refuser final : grpc::ServerGenericBidiReactor {
      Refuser() { Finish({grpc::StatusCode::PERMISSION_DENIED, std::string(kOwnerOnly)}); }
      void OnDone() override { delete this; }
    };
    return new Refuser;
  }

 private:
  Guard& guard_;
  std::shared_ptr<grpc::Service> health_ = MakeHealthService();
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::PassiveListener> connections_;
};

Listeners::Listeners() : health_(MakeHealthService()) {}

absl::Status Listeners::StartGrpc(const ListenOptions& options,
                                  const std::vector<grpc::Service*>& services,
                                  const std::optional<KeyPair>& pair, Guard& guard) {
  ASSIGN_OR_RETURN(address_, ParseAddress("--listen", options.listen));
  // The name has two addresses, and gRPC would be content to get the port on one of them.
  if (address_.host == "localhost") address_.host = "127.0.0.1";
  ASSIGN_OR_RETURN(const auto credentials, Secure(options, pair, guard));
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  SetLimits(builder, options.carries_tensors);
  int port = 0;
  Descriptor listener;
  if (options.OwnerOnly()) {
    listener = Listen(address_);
    if (listener.valid()) port = LocalEnd(listener).port;
    builder.experimental().AddPassiveListener(credentials, own_connections_);
  } else {
    builder.AddListeningPort(address_.ToString(), credentials, &port);
  }
  builder.RegisterService(health_.get());
  for (grpc::Service* service : services) builder.RegisterService(service);
  grpc_ = builder.BuildAndStart();
  if (grpc_ == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", address_.ToString(),
                                               ": the port is taken, or the address is not this "
                                               "machine's. Choose another with --listen."));
  }
  address_.port = port;
  if (!listener.valid()) return absl::OkStatus();
  gate_ =
      std::make_unique<OwnerGate>(std::move(listener), [=, this, &guard](int connection, bool own) {
        if (own) return own_connections_->AcceptConnectedFd(connection).IgnoreError();
        if (strangers_ == nullptr) strangers_ = std::make_unique<Strangers>(credentials, guard);
        strangers_->Take(connection);
      });
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Listeners>> Listeners::Start(
    const ListenOptions& options, const std::vector<grpc::Service*>& services, const Probes& probes,
    Guard& guard) {
  std::unique_ptr<Listeners> self(new Listeners);
  const Address& address = self->address_;
  ASSIGN_OR_RETURN(const Address http, ParseAddress("--http", options.http));
  ASSIGN_OR_RETURN(const std::optional<KeyPair> pair, options.credentials.ReadPair());
  RETURN_IF_ERROR(self->StartGrpc(options, services, pair, guard));

  Probes served = Completed(probes, pair, guard);
  const bool unguarded = !guard.enabled() && !options.insecure;
  if (unguarded && !http.IsLoopback()) served.page = nullptr;
  ASSIGN_OR_RETURN(
      self->http_,
      HttpServer::Start(http, served, {pair, guard, options.public_metrics, unguarded}));
  LogInfo("listening on ", address.ToString(), ", http on ", self->http_->address().ToString());
  if (served.page) {
    Address page = self->http_->address();
    if (page.host == "0.0.0.0" || page.host == "::") page.host = "THIS_HOST";
    LogInfo("the status page is at ", pair ? "https://" : "http://", page.ToString(), "/");
  }
  return self;
}

Listeners::~Listeners() {
  gate_.reset();
  if (grpc_ != nullptr) grpc_->Shutdown(std::chrono::system_clock::now());
}

std::string Listeners::LocalAddress() const {
  const bool any = address_.host == "0.0.0.0" || address_.host == "::";
  return Address{any ? "localhost" : address_.host, address_.port}.ToString();
}

std::shared_ptr<grpc::Channel> Listeners::DialWithin() const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return grpc_->InProcessChannel(arguments);
}

}  // namespace regatta
