#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/base/sync.h"
#include "common/security/tokens.h"

namespace grpc {
class AuthMetadataProcessor;
class ServerContextBase;
}  // namespace grpc

namespace regatta {

inline constexpr std::string_view kOwnerOnly =
    "without credentials, this server admits only the user who started it. To share it, give it "
    "--credentials from `coordinator credentials`.";

// Admits or refuses a server's calls by their tokens. It keeps the list of accepted tokens, and
// reads the list's file again when that changes. Thread-safe.
class Guard {
 public:
  // With an empty path, whoever gets in may do anything.
  static absl::StatusOr<std::unique_ptr<Guard>> Open(const Path& path);
  static Guard& None();

  bool enabled() const { return !path_.empty(); }
  uint64_t refusals() const { return refusals_; }

  // `caller` is empty if it is not known.
  using Listener =
      std::function<void(std::string_view caller, std::string_view method, std::string_view why)>;
  // Has each refusal passed on, from any thread. Call it before the server starts.
  void OnRefusal(Listener listener) { listener_ = std::move(listener); }
  void NoteRefusal(std::string_view caller, std::string_view method, std::string_view why);

  // `authorization` is that header's value: Bearer, or Basic with the token as its password.
  absl::Status Admit(std::string_view method, std::string_view authorization);
  // Asks Admit about each call, before any of its messages is read.
  std::shared_ptr<grpc::AuthMetadataProcessor> MakeProcessor();

  // Who makes a call that has been admitted. Streams ask again as they go, since a token may end.
  // If there is no list of tokens, or the call comes from within this process, the caller may act
  // as any worker.
  absl::StatusOr<Grant> Caller(const grpc::ServerContextBase& context);
  absl::Status CheckIs(const grpc::ServerContextBase& context, std::string_view worker_id);

 private:
  explicit Guard(Path path) : path_(std::move(path)) {}
  absl::Status Load() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Grant> Find(std::string_view authorization);

  const Path path_;
  Listener listener_;
  std::atomic<uint64_t> refusals_ = 0;
  Mutex mu_;
  Grants grants_ ABSL_GUARDED_BY(mu_);
  std::string text_ ABSL_GUARDED_BY(mu_);
  absl::Status trouble_ ABSL_GUARDED_BY(mu_);
  absl::Time read_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  absl::Time warned_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace regatta
