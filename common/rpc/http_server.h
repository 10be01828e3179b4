#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/rpc/address.h"
#include "common/rpc/guard.h"
#include "common/rpc/metrics.h"
#include "common/security/certificates.h"

namespace httplib {
class Server;
}

namespace regatta {

struct Page {
  std::string type;
  std::string body;
};

// What a program says about itself. The functions are called from the server's threads.
struct Probes {
  // An error makes /readyz answer 503 with its message.
  std::function<absl::Status()> ready;
  std::function<void(Metrics&)> collect;
  // Any other path. NotFound is 404.
  std::function<absl::StatusOr<Page>(const std::string& path)> page = nullptr;
};

struct HttpAccess {
  std::optional<KeyPair> tls;
  Guard& guard;
  // /metrics needs no token.
  bool public_metrics = false;
  // Pages are served only to this user's browser on this machine, and not to a web site that points
  // its own name at loopback.
  bool local_pages = false;
};

// Serves /metrics, /healthz, /readyz and the pages until destroyed.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Address address, const Probes& probes,
                                                           const HttpAccess& access);
  ~HttpServer();

  // With the real port, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  explicit HttpServer(const std::optional<KeyPair>& tls);

  std::unique_ptr<httplib::Server> server_;
  Address address_;
  std::thread thread_;
};

}  // namespace regatta
