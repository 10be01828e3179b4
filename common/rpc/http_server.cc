#include "common/rpc/http_server.h"

#include <httplib.h>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

constexpr size_t kThreads = 4;
constexpr size_t kMaxBodyBytes = 1024;

void AddRoutes(httplib::Server& server, const Probes& probes) {
  using httplib::Request;
  using httplib::Response;
  server.Get("/healthz", [](const Request&, Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server.Get("/readyz", [probes](const Request&, Response& response) {
    const absl::Status ready = probes.ready();
    response.status = ready.ok() ? 200 : 503;
    response.set_content(absl::StrCat(ready.ok() ? "ok" : ready.message(), "\n"), "text/plain");
  });
  server.Get("/metrics", [probes](const Request&, Response& response) {
    Metrics metrics;
    metrics.Add("regatta_build_info", "Always 1.", 1, {{"version", REGATTA_VERSION}});
    probes.collect(metrics);
    response.set_content(metrics.Render(), "text/plain; version=0.0.4; charset=utf-8");
  });
}

}  // namespace

HttpServer::HttpServer() : server_(std::make_unique<httplib::Server>()) {}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Address address,
                                                              const Probes& probes) {
  std::unique_ptr<HttpServer> self(new HttpServer);
  httplib::Server& server = *self->server_;
  server.new_task_queue = [] { return new httplib::ThreadPool(kThreads); };
  server.set_payload_max_length(kMaxBodyBytes);
  server.set_keep_alive_max_count(1);
  // The library's default is SO_REUSEPORT, under which two programs share a port unnoticed.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  AddRoutes(server, probes);
  int port = address.port;
  if (port == 0) {
    port = server.bind_to_any_port(address.host);
  } else if (!server.bind_to_port(address.host, port)) {
    port = -1;
  }
  if (port < 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", address.ToString(),
        ": the port is taken, or the address is not this machine's. Choose another with --http."));
  }
  self->address_ = {std::move(address.host), port};
  self->thread_ = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return self;
}

HttpServer::~HttpServer() {
  server_->stop();
  if (thread_.joinable()) thread_.join();
}

}  // namespace regatta
