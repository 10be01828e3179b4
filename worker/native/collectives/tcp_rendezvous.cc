#include "worker/native/collectives/tcp_rendezvous.h"

#include <fcntl.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/random.h"
#include "common/base/sha256.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kArrivalPoll = absl::Milliseconds(2);
constexpr absl::Duration kSilentWait = absl::Seconds(10);

// Of a signature, in hexadecimal.
constexpr size_t kSignatureBytes = 64;

class SignedStore {
 public:
  SignedStore(const std::string& host, const c10d::TCPStoreOptions& options, std::string secret)
      : store_(c10::make_intrusive<c10d::TCPStore>(host, options)), secret_(std::move(secret)) {}

  void Set(const std::string& key, const std::string& value) {
    const std::string signed_value = Signature(key, value) + value;
    store_->set(key, std::vector<uint8_t>(signed_value.begin(), signed_value.end()));
  }
  // Waits for the key. Nothing if its value is not signed.
  std::optional<std::string> Get(const std::string& key) {
    const std::vector<uint8_t> bytes = store_->get(key);
    const std::string all(bytes.begin(), bytes.end());
    std::string value = all.substr(std::min(all.size(), kSignatureBytes));
    if (!all.starts_with(Signature(key, value))) return std::nullopt;
    return value;
  }
  // The same without waiting.
  std::optional<std::string> Find(const std::string& key) {
    return store_->check({key}) ? Get(key) : std::nullopt;
  }
  // A key that a process with another secret does not use.
  std::string OwnKey(const std::string& name) const { return "regatta/" + Signature(name, ""); }

 private:
  std::string Signature(const std::string& key, const std::string& value) const {
    return HmacHex(secret_, absl::StrCat(key.size(), " ", key, value));
  }

  c10::intrusive_ptr<c10d::Store> store_;
  std::string secret_;
};

constexpr const char* kOtherSecret =
    "rank 0 has another secret. Give every rank the same --out, or the same --secret-file.";

// torchrun's store outlives the ranks that it restarts, so each launch needs keys of its own. Rank
// 0 answers every other rank's latest greeting with their prefix, until that rank has used it.
std::string AgreeOnPrefix(SignedStore& store, const GroupOptions& group) {
  const auto greeting = [&](int rank) { return store.OwnKey(absl::StrCat("hello/", rank)); };
  const auto required = [&](const std::string& key) {
    const std::optional<std::string> value = store.Get(key);
    if (!value) throw std::runtime_error(kOtherSecret);
    return *value;
  };
  std::string fresh = absl::StrCat("regatta/", UniqueNumber(), "/");
  if (group.rank > 0) {
    // So that a wrong secret is an error at once.
    required("regatta/launch");
    store.Set(greeting(group.rank), fresh);
    std::string prefix = required(fresh);
    store.Set(absl::StrCat(prefix, "here/", group.rank), "1");
    return prefix;
  }
  store.Set("regatta/launch", "");
  const absl::Time start = MonotonicNow();
  bool said = false;
  for (int rank = 1; rank < group.size; ++rank) {
    for (; !store.Find(absl::StrCat(fresh, "here/", rank)); absl::SleepFor(kArrivalPoll)) {
      if (const std::optional<std::string> asked = store.Find(greeting(rank)))
        store.Set(*asked, fresh);
      const absl::Duration waited = MonotonicNow() - start;
      TORCH_CHECK(waited < group.timeout, "rank ", rank,
                  " did not come. Check that it started, with this launch's secret.");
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
                const GroupOptions& group, const std::string& secret)
      : store_(host, options, secret), prefix_(AgreeOnPrefix(store_, group)) {}

  absl::Status Set(const std::string& key, const std::string& value) override try {
    store_.Set(prefix_ + key, value);
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return AsUnavailable(error);
  }

  absl::StatusOr<std::string> Get(const std::string& key) override try {
    if (std::optional<std::string> value = store_.Get(prefix_ + key)) return *std::move(value);
    return absl::PermissionDeniedError("something other than a rank wrote to the launch's store");
  } catch (const std::exception& error) {
    return AsUnavailable(error);
  }

  void Cancel() override {}

 private:
  SignedStore store_;
  std::string prefix_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Rendezvous>> OpenTcpRendezvous(const Address& master,
                                                              const Descriptor& listener,
                                                              const GroupOptions& group,
                                                              const std::string& secret) try {
  c10d::TCPStoreOptions options;
  options.port = master.port;
  options.isServer = listener.valid();
  options.waitWorkers = false;
  options.timeout = absl::ToChronoMilliseconds(group.timeout);
  // The store closes the one that it is given.
  if (listener.valid()) options.masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0);
  return std::make_shared<TcpRendezvous>(master.host, options, group, secret);
} catch (const std::exception& error) {
  return AsUnavailable(error);
}

}  // namespace regatta
