#include "common/rpc/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <atomic>
#include <cstdlib>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/rpc/address.h"
#include "common/security/credentials.h"

namespace regatta {
namespace {

// Reads the file for each call, so that the token can be replaced.
class TokenSource final : public grpc::MetadataCredentialsPlugin {
 public:
  explicit TokenSource(Credentials files) : files_(std::move(files)) {}

  bool IsBlocking() const override { return false; }
  grpc::Status GetMetadata(grpc::string_ref /*url*/, grpc::string_ref /*method*/,
                           const grpc::AuthContext& /*context*/,
                           std::multimap<std::string, std::string>* metadata) override {
    const absl::StatusOr<std::string> token = files_.ReadToken();
    if (!token.ok())
      return {grpc::StatusCode::UNAUTHENTICATED, std::string(token.status().message())};
    metadata->emplace("authorization", "Bearer " + *token);
    return grpc::Status::OK;
  }

 private:
  const Credentials files_;
};

struct Identity {
  grpc::SslCredentialsOptions tls;
  Credentials files;
};

// Empty for plain text.
std::optional<Identity>& OwnIdentity() {
  static absl::NoDestructor<std::optional<Identity>> identity;
  return *identity;
}

std::shared_ptr<grpc::ChannelCredentials> OwnCredentials() {
  const std::optional<Identity>& own = OwnIdentity();
  if (!own) return grpc::InsecureChannelCredentials();
  if (own->files.token_file.empty()) return grpc::SslCredentials(own->tls);
  return grpc::CompositeChannelCredentials(
      grpc::SslCredentials(own->tls),
      grpc::MetadataCredentialsFromPlugin(std::make_unique<TokenSource>(own->files)));
}

// The variable that names gRPC's proxy. Null if none does.
const char* ProxyVariable() {
  for (const char* name : {"grpc_proxy", "https_proxy", "http_proxy"}) {
    if (const char* value = std::getenv(name)) return *value == '\0' ? nullptr : name;
  }
  return nullptr;
}

// Whether any channel has been allowed to use the proxy.
std::atomic<bool> may_have_used_proxy = false;

grpc::ChannelArguments UsualArguments(Traffic traffic, bool by_proxy) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, by_proxy ? 1 : 0);
  // gRPC would otherwise keep a copy of what it sends, to retry with. We retry ourselves.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, this one limits how long a connection attempt may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, PingTimeoutMilliseconds(traffic));
  arguments.SetInt("grpc.http2.ping_timeout_ms", PingTimeoutMilliseconds(traffic));
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return arguments;
}

}  // namespace

std::shared_ptr<grpc::Channel> Dial(const std::string& address, Traffic traffic) {
  const bool by_proxy = !ParseAddress("", address).value_or(Address()).IsLoopback();
  if (by_proxy) may_have_used_proxy = true;
  return grpc::CreateCustomChannel("dns:///" + address, OwnCredentials(),
                                   UsualArguments(traffic, by_proxy));
}

std::shared_ptr<grpc::Channel> DialPinned(const std::string& address,
                                          const std::string& certificate, const std::string& name) {
  grpc::ChannelArguments arguments = UsualArguments(Traffic::kTensors, /*by_proxy=*/false);
  arguments.SetSslTargetNameOverride(name);
  return grpc::CreateCustomChannel("dns:///" + address, grpc::SslCredentials({certificate, "", ""}),
                                   arguments);
}

absl::Status DialAs(const Credentials& credentials) {
  if (!credentials.any()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string authority, credentials.ReadAuthority());
  ASSIGN_OR_RETURN(const std::optional<KeyPair> pair, credentials.ReadPair());
  RETURN_IF_ERROR(credentials.ReadToken().status());
  OwnIdentity() = {{authority, pair ? pair->key : "", pair ? pair->certificate : ""}, credentials};
  return absl::OkStatus();
}

std::string ExplainFailure(const absl::Status& status) {
  const std::string text = absl::AsciiStrToLower(status.message());
  const auto has = [&](std::string_view words) { return absl::StrContains(text, words); };
  const auto with = [&](std::string_view remedy) {
    return absl::StrCat(remedy, " gRPC says: ", status.message());
  };
  if (!absl::IsUnavailable(status)) return std::string(status.message());
  // gRPC gives these causes only as text.
  if (has("certificate has expired"))
    return with(
        "The server's certificate has expired. Renew it with `coordinator credentials --host`.");
  if (has("certificate verify failed"))
    return with(
        "The server's certificate is not from the authority in --tls-ca, or has expired. Use this "
        "cluster's credentials.");
  if (has("peer certificate") || has("hostname verification"))
    return with(
        "The server's certificate lacks this host. Use a name that it has, or add this one with "
        "`coordinator credentials --host`.");
  if (has("wrong version number"))
    return with("The server does not use TLS. Leave out the credentials.");
  if (const char* proxy = ProxyVariable(); proxy != nullptr && may_have_used_proxy) {
    return with(absl::StrCat("Calls go through the proxy in ", proxy,
                             ". To go straight to this host, list it in no_proxy."));
  }
  const bool hung_up = has("socket closed") || has("reset by peer") || has("broken pipe") ||
                       has("handshake") || has("settings frame") || has("alert");
  if (!hung_up || !has("failed to connect")) return std::string(status.message());
  const std::optional<Identity>& own = OwnIdentity();
  if (!own) return with("The server hung up. If it uses TLS, give --credentials.");
  return with(
      !own->tls.pem_cert_chain.empty()
          ? "The server hung up. It may not use TLS, or not accept this --tls-cert."
          : "The server hung up. It may not use TLS, or it demands --tls-cert and --tls-key.");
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

void PrepareGrpc() {
  // gRPC's own resolver knows nothing of names from mDNS, LDAP or NIS.
  setenv("GRPC_DNS_RESOLVER", "native", /*replace=*/0);
  absl::InitializeLog();
  const bool wanted = std::getenv("GRPC_VERBOSITY") != nullptr;
  absl::SetStderrThreshold(wanted ? absl::LogSeverityAtLeast::kInfo
                                  : absl::LogSeverityAtLeast::kFatal);
}

}  // namespace regatta
