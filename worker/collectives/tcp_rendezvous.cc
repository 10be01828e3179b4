#include "worker/collectives/tcp_rendezvous.h"

#include <fcntl.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace regatta {
namespace {

absl::Status Failure(const std::exception& error) {
  const std::string_view text = error.what();
  return absl::UnavailableError(text.substr(0, text.find('\n')));
}

class TcpRendezvous final : public Rendezvous {
 public:
  TcpRendezvous(const std::string& host, const c10d::TCPStoreOptions& options, std::string prefix)
      : store_(c10::make_intrusive<c10d::TCPStore>(host, options)), prefix_(std::move(prefix)) {}

  absl::Status Set(const std::string& key, const std::string& value) override try {
    store_->set(prefix_ + key, std::vector<uint8_t>(value.begin(), value.end()));
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return Failure(error);
  }

  absl::StatusOr<std::string> Get(const std::string& key) override try {
    const std::vector<uint8_t> value = store_->get(prefix_ + key);
    return std::string(value.begin(), value.end());
  } catch (const std::exception& error) {
    return Failure(error);
  }

  void Cancel() override {}

 private:
  c10::intrusive_ptr<c10d::TCPStore> store_;
  std::string prefix_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Rendezvous>> OpenTcpRendezvous(const Address& master,
                                                              const Descriptor& listener,
                                                              std::string prefix,
                                                              absl::Duration timeout) try {
  c10d::TCPStoreOptions options;
  options.port = master.port;
  options.isServer = listener.valid();
  options.waitWorkers = false;
  options.timeout = absl::ToChronoMilliseconds(timeout);
  // The store closes the one that it is given.
  if (listener.valid()) options.masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0);
  return std::make_shared<TcpRendezvous>(master.host, options, std::move(prefix));
} catch (const std::exception& error) {
  return Failure(error);
}

}  // namespace regatta
