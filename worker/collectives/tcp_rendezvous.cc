#include "worker/collectives/tcp_rendezvous.h"

#include <fcntl.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/random.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kArrivalPoll = absl::Milliseconds(2);
constexpr absl::Duration kSilentWait = absl::Seconds(10);

// torchrun's store outlives the ranks that it restarts, so each launch needs keys of its own. Rank
// 0 answers every other rank's latest greeting with their prefix, until that rank has used it.
std::string AgreeOnPrefix(c10d::Store& store, const GroupOptions& group) {
  const auto greeting = [](int rank) { return absl::StrCat("regatta/hello/", rank); };
  std::string fresh = absl::StrCat("regatta/", UniqueNumber(), "/");
  if (group.rank > 0) {
    store.set(greeting(group.rank), fresh);
    std::string prefix = store.get_to_str(fresh);
    store.set(absl::StrCat(prefix, "here/", group.rank), "1");
    return prefix;
  }
  const absl::Time start = MonotonicNow();
  bool said = false;
  for (int rank = 1; rank < group.size; ++rank) {
    for (; !store.check({absl::StrCat(fresh, "here/", rank)}); absl::SleepFor(kArrivalPoll)) {
      if (store.check({greeting(rank)})) store.set(store.get_to_str(greeting(rank)), fresh);
      const absl::Duration waited = MonotonicNow() - start;
      TORCH_CHECK(waited < group.timeout, "rank ", rank, " did not come. Check that it started.");
      if (waited > kSilentWait && !std::exchange(said, true)) {
        std::cerr << absl::StrCat("waiting for rank ", rank, " of ", group.size, "\n");
      }
    }
  }
  return fresh;
}

class TcpRendezvous final : public Rendezvous {
 public:
  TcpRendezvous(const std::string& host, const c10d::TCPStoreOptions& options,
                const GroupOptions& group)
      : store_(c10::make_intrusive<c10d::TCPStore>(host, options)),
        prefix_(AgreeOnPrefix(*store_, group)) {}

  absl::Status Set(const std::string& key, const std::string& value) override try {
    store_->set(prefix_ + key, std::vector<uint8_t>(value.begin(), value.end()));
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return AsUnavailable(error);
  }

  absl::StatusOr<std::string> Get(const std::string& key) override try {
    const std::vector<uint8_t> value = store_->get(prefix_ + key);
    return std::string(value.begin(), value.end());
  } catch (const std::exception& error) {
    return AsUnavailable(error);
  }

  void Cancel() override {}

 private:
  c10::intrusive_ptr<c10d::TCPStore> store_;
  std::string prefix_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Rendezvous>> OpenTcpRendezvous(const Address& master,
                                                              const Descriptor& listener,
                                                              const GroupOptions& group) try {
  c10d::TCPStoreOptions options;
  options.port = master.port;
  options.isServer = listener.valid();
  options.waitWorkers = false;
  options.timeout = absl::ToChronoMilliseconds(group.timeout);
  // The store closes the one that it is given.
  if (listener.valid()) options.masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0);
  return std::make_shared<TcpRendezvous>(master.host, options, group);
} catch (const std::exception& error) {
  return AsUnavailable(error);
}

}  // namespace regatta
