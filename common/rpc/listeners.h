#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/command_line.h"
#include "common/rpc/address.h"
#include "common/rpc/http_server.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace regatta {

struct ListenOptions {
  std::string listen = "127.0.0.1:0";
  std::string http = "127.0.0.1:0";
  bool insecure = false;

  void AddTo(Command& command);
  // InvalidArgument if Listeners::Start would refuse an address.
  absl::Status Check() const;
};

// A program's two ports: gRPC, with health and reflection beside the given services, and HTTP.
// Destroying it cancels the calls in progress and waits for their handlers.
class Listeners {
 public:
  // Logs both addresses. The services must outlive the result.
  static absl::StatusOr<std::unique_ptr<Listeners>> Start(
      const ListenOptions& options, const std::vector<grpc::Service*>& services,
      const Probes& probes);
  ~Listeners();

  // Of the gRPC port, with its real number, as a client on this machine dials it.
  std::string LocalAddress() const;

 private:
  Listeners();

  std::shared_ptr<grpc::Service> health_;
  std::unique_ptr<grpc::Server> grpc_;
  std::unique_ptr<HttpServer> http_;
  Address address_;
};

}  // namespace regatta
