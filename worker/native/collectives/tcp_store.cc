#include "worker/native/collectives/tcp_store.h"

#include <fcntl.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "worker/native/collectives/transport.h"

namespace regatta {
namespace {

class TcpStore final : public LaunchStore {
 public:
  TcpStore(const std::string& host, const c10d::TCPStoreOptions& options)
      : store_(c10::make_intrusive<c10d::TCPStore>(host, options)) {}

  absl::Status Set(const std::string& key, const std::string& value) override try {
    store_->set(key, std::vector<uint8_t>(value.begin(), value.end()));
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return AsUnavailable(error);
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key, bool wait) override try {
    if (!wait && !store_->check({key})) return std::nullopt;
    const std::vector<uint8_t> bytes = store_->get(key);
    return std::string(bytes.begin(), bytes.end());
  } catch (const std::exception& error) {
    return AsUnavailable(error);
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaunchStore>> OpenTcpStore(const Address& master,
                                                          const Descriptor& listener,
                                                          absl::Duration timeout) try {
  c10d::TCPStoreOptions options;
  options.port = master.port;
  options.isServer = listener.valid();
  options.waitWorkers = false;
  options.timeout = absl::ToChronoMilliseconds(timeout);
  // The store closes the descriptor that it is given, so it gets a duplicate.
  if (listener.valid()) options.masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0);
  return std::make_unique<TcpStore>(master.host, options);
} catch (const std::exception& error) {
  return AsUnavailable(error);
}

}  // namespace regatta
