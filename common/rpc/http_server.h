#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "common/rpc/address.h"
#include "common/rpc/metrics.h"

namespace httplib {
class Server;
}

namespace regatta {

// What a program says about itself. Both are called from the server's threads.
struct Probes {
  // An error makes /readyz answer 503 with its message.
  std::function<absl::Status()> ready;
  std::function<void(Metrics&)> collect;
};

// Serves /metrics, /healthz and /readyz until destroyed.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Address address, const Probes& probes);
  ~HttpServer();

  // With the real port, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  HttpServer();

  std::unique_ptr<httplib::Server> server_;
  Address address_;
  std::thread thread_;
};

}  // namespace regatta
