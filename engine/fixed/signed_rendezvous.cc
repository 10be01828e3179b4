#include "engine/fixed/signed_rendezvous.h"

#include <openssl/crypto.h>

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/random.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kArrivalPoll = absl::Milliseconds(2);
constexpr absl::Duration kSilentWait = absl::Seconds(10);
// A signature is in hexadecimal.
constexpr size_t kSignatureBytes = 64;

class SignedRendezvous final : public Rendezvous {
 public:
  SignedRendezvous(std::unique_ptr<LaunchStore> store, std::string secret)
      : store_(std::move(store)), secret_(std::move(secret)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return Write(prefix_ + key, value);
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    return Require(prefix_ + key, "something other than a rank wrote to the launch's store");
  }

  void Cancel() override {}

  // torchrun's store outlives the ranks that it restarts, so each launch needs its own prefix for
  // its keys. Every other rank greets rank 0, which answers the latest greeting with the prefix
  // until that rank has used it.
  absl::Status Greet(int rank) {
    constexpr const char* kOtherSecret =
        "rank 0 has another secret. Give every rank the same --out, or the same --secret-file.";
    // So that a wrong secret is an error at once.
    RETURN_IF_ERROR(Require("regatta/launch", kOtherSecret).status());
    RETURN_IF_ERROR(Write(GreetingOf(rank), prefix_));
    ASSIGN_OR_RETURN(prefix_, Require(prefix_, kOtherSecret));
    return Set(absl::StrCat("here/", rank), "1");
  }

  absl::Status AwaitGreetings(int size, absl::Duration timeout) {
    RETURN_IF_ERROR(Write("regatta/launch", ""));
    const absl::Time start = MonotonicNow();
    bool said = false;
    for (int rank = 1; rank < size;) {
      ASSIGN_OR_RETURN(const auto here, Read(absl::StrCat(prefix_, "here/", rank), /*wait=*/false));
      if (here) {
        ++rank;
        continue;
      }
      ASSIGN_OR_RETURN(const auto asked, Read(GreetingOf(rank), /*wait=*/false));
      if (asked) RETURN_IF_ERROR(Write(*asked, prefix_));
      const absl::Duration waited = MonotonicNow() - start;
      if (waited >= timeout) {
        return absl::UnavailableError(absl::StrCat(
            "rank ", rank, " did not come. Check that it started, with this launch's secret."));
      }
      if (waited > kSilentWait && !said)
        std::cerr << absl::StrCat("waiting for rank ", rank, " of ", size, "\n");
      said |= waited > kSilentWait;
      absl::SleepFor(kArrivalPoll);
    }
    return absl::OkStatus();
  }

 private:
  std::string Signature(const std::string& key, const std::string& value) const {
    return HmacHex(secret_, absl::StrCat(key.size(), " ", key, value));
  }

  // A process with another secret does not use this key.
  std::string GreetingOf(int rank) const {
    return "regatta/" + Signature(absl::StrCat("hello/", rank), "");
  }

  absl::Status Write(const std::string& key, const std::string& value) {
    return store_->Set(key, Signature(key, value) + value);
  }

  // Nothing if the value is absent, or not signed.
  absl::StatusOr<std::optional<std::string>> Read(const std::string& key, bool wait) {
    ASSIGN_OR_RETURN(const std::optional<std::string> all, store_->Get(key, wait));
    if (!all) return std::nullopt;
    if (all->size() < kSignatureBytes) return std::nullopt;
    std::string value = all->substr(kSignatureBytes);
    if (CRYPTO_memcmp(all->data(), Signature(key, value).data(), kSignatureBytes) != 0)
      return std::nullopt;
    return value;
  }

  absl::StatusOr<std::string> Require(const std::string& key, std::string_view unless_signed) {
    ASSIGN_OR_RETURN(const std::optional<std::string> value, Read(key, /*wait=*/true));
    if (value) return *value;
    return absl::PermissionDeniedError(unless_signed);
  }

  std::unique_ptr<LaunchStore> store_;
  std::string secret_;
  // The prefix of the keys. At first it is this rank's own, and after the greeting it is rank 0's.
  std::string prefix_ = absl::StrCat("regatta/", UniqueNumber(), "/");
};

}  // namespace

absl::StatusOr<std::shared_ptr<Rendezvous>> OpenSignedRendezvous(std::unique_ptr<LaunchStore> store,
                                                                 int rank, int size,
                                                                 absl::Duration timeout,
                                                                 std::string secret) {
  auto rendezvous = std::make_shared<SignedRendezvous>(std::move(store), std::move(secret));
  RETURN_IF_ERROR(rank == 0 ? rendezvous->AwaitGreetings(size, timeout) : rendezvous->Greet(rank));
  return rendezvous;
}

}  // namespace regatta
