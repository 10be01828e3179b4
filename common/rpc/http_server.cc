#include "common/rpc/http_server.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
// With the usual five, a burst of connections would make a probe wait a second to be accepted.
#define CPPHTTPLIB_LISTEN_BACKLOG 4096
#include <httplib.h>

#include <future>
#include <list>

#include "absl/strings/str_cat.h"
#include "common/base/sync.h"
#include "common/rpc/peer_user.h"
#include "common/security/roles.h"

namespace regatta {
namespace {

constexpr size_t kMaxConnections = 4096;
constexpr size_t kMaxBodyBytes = 1024;

using httplib::Request;
using httplib::Response;

// A page may use nothing but its own files, and no other site may frame it.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'";

// A connection holds its thread until it has sent a request, so in the library's pool a probe would
// wait behind silent ones.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> serve) override {
    const Lock lock(mu_);
    threads_.remove_if([](const std::future<void>& thread) {
      return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    if (threads_.size() == kMaxConnections) return false;
    try {
      threads_.push_back(std::async(std::launch::async, std::move(serve)));
    } catch (const std::system_error&) {
      return false;
    }
    return true;
  }

  void shutdown() override {
    const Lock lock(mu_);
    threads_.clear();
  }

 private:
  Mutex mu_;
  // Destroying a future waits for its thread.
  std::list<std::future<void>> threads_ ABSL_GUARDED_BY(mu_);
};

void Refuse(int code, std::string_view why, Response& response) {
  response.status = code;
  if (code == 401)
    response.set_header("WWW-Authenticate", R"(Basic realm="Regatta: any name, and your token")");
  response.set_content(absl::StrCat(why, "\n"), "text/plain; charset=utf-8");
}

bool Admit(Guard& guard, const Request& request, Response& response) {
  const absl::Status verdict = guard.Admit(kReadPages, request.get_header_value("Authorization"));
  if (!verdict.ok())
    Refuse(absl::IsUnauthenticated(verdict) ? 401 : 403, verdict.message(), response);
  return verdict.ok();
}

bool NamesLoopback(const std::string& host) {
  const absl::StatusOr<Address> given = ParseAddress("", host);
  const absl::StatusOr<Address> address = given.ok() ? given : ParseAddress("", host + ":80");
  return address.ok() && address->IsLoopback();
}

void AddRoutes(httplib::Server& server, const Probes& probes, const HttpAccess& access) {
  server.set_default_headers({{"Content-Security-Policy", kPolicy},
                              {"X-Content-Type-Options", "nosniff"},
                              {"Cache-Control", "no-store"}});
  server.Get("/healthz", [](const Request&, Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server.Get("/readyz", [probes](const Request&, Response& response) {
    const absl::Status ready = probes.ready();
    response.status = ready.ok() ? 200 : 503;
    response.set_content(absl::StrCat(ready.ok() ? "ok" : ready.message(), "\n"), "text/plain");
  });
  server.Get("/metrics", [probes, access](const Request& request, Response& response) {
    if (!access.public_metrics && !Admit(access.guard, request, response)) return;
    Metrics metrics;
    probes.collect(metrics);
    response.set_content(metrics.Render(), "text/plain; version=0.0.4; charset=utf-8");
  });
  if (!probes.page) return;
  const auto serve_page = [probes, access](const Request& request, Response& response) {
    if (!Admit(access.guard, request, response)) return;
    if (access.local_pages && !IsOwnUser({request.remote_addr, request.remote_port},
                                         {request.local_addr, request.local_port})) {
      access.guard.NoteRefusal("", kReadPages, "another user of this machine asked");
      Refuse(403, kOwnerOnly, response);
    } else if (access.local_pages && !NamesLoopback(request.get_header_value("Host"))) {
      Refuse(403, "Open this page as localhost, or give the coordinator --credentials.", response);
    } else if (absl::StatusOr<Page> page = probes.page(request.path); page.ok()) {
      response.set_content(std::move(page->body), page->type);
    } else {
      Refuse(absl::IsNotFound(page.status()) ? 404 : 500, page.status().message(), response);
    }
  };
  for (const char* pattern : {"/", "/:file", "/api/:list", "/api/jobs/:id"})
    server.Get(pattern, serve_page);
}

}  // namespace

HttpServer::HttpServer(const std::optional<KeyPair>& tls) {
  if (!tls) {
    server_ = std::make_unique<httplib::Server>();
    return;
  }
  httplib::SSLServer::PemMemory pem{};
  pem.cert_pem = tls->certificate.c_str();
  pem.cert_pem_len = tls->certificate.size();
  pem.key_pem = tls->key.c_str();
  pem.key_pem_len = tls->key.size();
  server_ = std::make_unique<httplib::SSLServer>(pem);
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Address address, const Probes& probes,
                                                              const HttpAccess& access) {
  std::unique_ptr<HttpServer> self(new HttpServer(access.tls));
  httplib::Server& server = *self->server_;
  server.new_task_queue = [] { return new ThreadPerConnection; };
  server.set_payload_max_length(kMaxBodyBytes);
  server.set_keep_alive_max_count(1);
  // The library's default is SO_REUSEPORT, under which two programs share a port unnoticed.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  AddRoutes(server, probes, access);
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
