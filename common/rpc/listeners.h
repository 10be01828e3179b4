#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/command_line.h"
#include "common/rpc/address.h"
#include "common/rpc/http_server.h"
#include "common/rpc/owner_gate.h"
#include "common/security/credentials.h"

namespace grpc_core::experimental {
class PassiveListener;
}

namespace grpc {
class Channel;
class Server;
class Service;
}  // namespace grpc

namespace regatta {

struct ListenOptions {
  std::string listen = "127.0.0.1:0";
  std::string http = "127.0.0.1:0";
  bool insecure = false;
  bool public_metrics = false;
  // Here, the token file lists the tokens that the server accepts.
  Credentials credentials = {};
  bool mutual_tls = false;
  // Whether tensors pass through the gRPC port.
  bool carries_tensors = false;

  void AddTo(Command& command);
  // For `credentials` and `mutual_tls`.
  void AddSecurityTo(Command& command);
  // These options with the credentials' files found. InvalidArgument if a port would be open to
  // other machines without the user having asked for that.
  absl::StatusOr<ListenOptions> Resolve() const;
  // Once resolved: whether nothing but a caller's user id says who it is.
  bool OwnerOnly() const { return !insecure && !mutual_tls && credentials.token_file.empty(); }
};

// A program's two ports: gRPC, with health and reflection beside the given services, and HTTP.
// Without credentials, only this process's user gets more than health, probes and metrics.
// Destroying it cancels the calls in progress and waits for their handlers.
class Listeners {
 public:
  // Logs both addresses. The options are resolved. The services and the guard must outlive the
  // result.
  static absl::StatusOr<std::unique_ptr<Listeners>> Start(
      const ListenOptions& options, const std::vector<grpc::Service*>& services,
      const Probes& probes, Guard& guard = Guard::None());
  ~Listeners();

  // The address of the gRPC port, with its real number, as a client on this machine dials it.
  std::string LocalAddress() const;
  // A channel to the same services from within this process, which needs no credentials.
  std::shared_ptr<grpc::Channel> DialWithin() const;

 private:
  class Strangers;

  Listeners();
  absl::Status StartGrpc(const ListenOptions& options, const std::vector<grpc::Service*>& services,
                         const std::optional<KeyPair>& pair, Guard& guard);

  std::shared_ptr<grpc::Service> health_;
  std::unique_ptr<grpc::Server> grpc_;
  std::unique_ptr<grpc_core::experimental::PassiveListener> own_connections_;
  std::unique_ptr<Strangers> strangers_;
  std::unique_ptr<OwnerGate> gate_;
  std::unique_ptr<HttpServer> http_;
  Address address_;
};

}  // namespace regatta
