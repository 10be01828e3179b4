#include "common/rpc/guard.h"

#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/server_context.h>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/rpc/client.h"
#include "common/security/credentials.h"
#include "common/security/roles.h"

namespace regatta {
namespace {

constexpr absl::Duration kRereadPeriod = absl::Seconds(1);
// The least time between two warnings, so that refusals cannot fill the log.
constexpr absl::Duration kWarningPeriod = absl::Seconds(10);

using Metadata = std::multimap<grpc::string_ref, grpc::string_ref>;

std::string_view ValueOf(const Metadata& metadata, const char* key) {
  const auto [first, last] = metadata.equal_range(key);
  return first == last ? "" : std::string_view(first->second.data(), first->second.size());
}

std::string TokenIn(std::string_view authorization) {
  const std::string_view rest = absl::StripAsciiWhitespace(
      authorization.substr(std::min(authorization.find(' '), authorization.size())));
  if (absl::StartsWithIgnoreCase(authorization, "Bearer ")) return std::string(rest);
  std::string pair;
  if (!absl::StartsWithIgnoreCase(authorization, "Basic ") || !absl::Base64Unescape(rest, &pair))
    return "";
  return pair.substr(pair.find(':') + 1);
}

class Processor final : public grpc::AuthMetadataProcessor {
 public:
  explicit Processor(Guard& guard) : guard_(guard) {}

  bool IsBlocking() const override { return false; }
  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    return ToGrpc(guard_.Admit(ValueOf(metadata, ":path"), ValueOf(metadata, "authorization")));
  }

 private:
  Guard& guard_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Guard>> Guard::Open(const Path& path) {
  std::unique_ptr<Guard> guard(new Guard(path));
  if (path.empty()) return guard;
  const Lock lock(guard->mu_);
  RETURN_IF_ERROR(Prefixed("--token-file", guard->Load()));
  return guard;
}

Guard& Guard::None() {
  static Guard none("");
  return none;
}

absl::Status Guard::Load() {
  const bool first = std::exchange(read_at_, MonotonicNow()) == absl::InfinitePast();
  ASSIGN_OR_RETURN(std::string text, ReadSecretFile(path_));
  if (!first && text == text_) return absl::OkStatus();
  absl::StatusOr<Grants> grants = ParseGrants(text);
  RETURN_IF_ERROR(Prefixed(path_.string(), grants.status()));
  grants_ = *std::move(grants);
  text_ = std::move(text);
  LogInfo("accepting the ", Counted(grants_.size(), "token"), " of ", path_.string());
  return absl::OkStatus();
}

absl::StatusOr<Grant> Guard::Find(std::string_view authorization) {
  const Lock lock(mu_);
  if (MonotonicNow() - read_at_ >= kRereadPeriod) {
    const absl::Status loaded = Load();
    if (std::exchange(trouble_, loaded) != loaded && !loaded.ok())
      LogWarning("keeping the earlier tokens: ", loaded.message());
  }
  return Identify(grants_, TokenIn(authorization), absl::Now());
}

void Guard::NoteRefusal(std::string_view caller, std::string_view method, std::string_view why) {
  ++refusals_;
  if (listener_) listener_(caller, method, why);
}

absl::Status Guard::Admit(std::string_view method, std::string_view authorization) {
  if (!enabled() || IsPublic(method)) return absl::OkStatus();
  const absl::StatusOr<Grant> grant = Find(authorization);
  absl::Status verdict = grant.ok() ? CheckRole(*grant, method) : grant.status();
  if (verdict.ok()) return verdict;
  NoteRefusal(grant.ok() ? grant->name : "", method, verdict.message());
  const Lock lock(mu_);
  if (MonotonicNow() - warned_at_ >= kWarningPeriod) {
    warned_at_ = MonotonicNow();
    LogWarning("refused ", Quoted(method), ": ", verdict.message());
  }
  return verdict;
}

std::shared_ptr<grpc::AuthMetadataProcessor> Guard::MakeProcessor() {
  return std::make_shared<Processor>(*this);
}

absl::StatusOr<Grant> Guard::Caller(const grpc::ServerContextBase& context) {
  const std::string_view authorization = ValueOf(context.client_metadata(), "authorization");
  // No call from outside is admitted without the header.
  if (!enabled() || authorization.empty()) return Grant{Role::kWorker, "*"};
  return Find(authorization);
}

absl::Status Guard::CheckIs(const grpc::ServerContextBase& context, std::string_view worker_id) {
  const absl::StatusOr<Grant> caller = Caller(context);
  absl::Status verdict = caller.ok() ? caller->CheckIs(worker_id) : caller.status();
  if (!verdict.ok())
    NoteRefusal(caller.ok() ? caller->name : "", "a worker's call", verdict.message());
  return verdict;
}

}  // namespace regatta
