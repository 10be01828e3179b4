#include "worker/host/script_group.h"

#include <future>

#include "common/base/status_macros.h"
#include "common/base/time.h"

namespace regatta {
namespace {

using internal::Collective;
using internal::StoreCall;

constexpr std::chrono::milliseconds kRendezvousPoll(5);

absl::StatusOr<internal::Done> AskStore(ScriptLink& link, StoreCall::Kind kind,
                                        const std::string& key, const std::string& value = "",
                                        int port = 0) {
  internal::Request request;
  StoreCall& call = *request.mutable_store();
  call.set_kind(kind);
  call.set_key(key);
  call.set_value(value);
  call.set_port(port);
  return link.Ask(std::move(request));
}

// A launch's store, whose operations the script carries out for the host.
class BorrowedStore final : public LaunchStore {
 public:
  explicit BorrowedStore(ScriptLink& link) : link_(link) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return AskStore(link_, StoreCall::KIND_SET, key, value).status();
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key, bool wait) override {
    ASSIGN_OR_RETURN(const internal::Done done,
                     AskStore(link_, wait ? StoreCall::KIND_GET : StoreCall::KIND_FIND, key));
    return done.has_value() ? std::optional(done.value()) : std::nullopt;
  }

 private:
  ScriptLink& link_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaunchStore>> BorrowStore(ScriptLink& link, const std::string& host,
                                                         int port) {
  RETURN_IF_ERROR(AskStore(link, StoreCall::KIND_OPEN, host, "", port).status());
  return std::make_unique<BorrowedStore>(link);
}

absl::StatusOr<std::string> ScriptGroup::Share(const StoreCall& call,
                                               Rendezvous& rendezvous) const {
  const auto share = [&]() -> absl::StatusOr<std::string> {
    if (call.kind() != StoreCall::KIND_SET) return rendezvous.Get(call.key());
    RETURN_IF_ERROR(rendezvous.Set(call.key(), call.value()));
    return "";
  };
  if (!keep_waiting_) return share();
  std::future<absl::StatusOr<std::string>> shared = std::async(std::launch::async, share);
  while (shared.wait_for(kRendezvousPoll) != std::future_status::ready) {
    absl::Status wanted = keep_waiting_();
    if (wanted.ok()) continue;
    rendezvous.Cancel();
    return wanted;
  }
  absl::StatusOr<std::string> value = shared.get();
  return value.ok() ? value : absl::UnavailableError(value.status().message());
}

absl::Status ScriptGroup::Join(const Seat& seat, const std::string& collectives,
                               Quorum::KeepWaiting keep_waiting) {
  rank_ = seat.rank;
  size_ = seat.size;
  keep_waiting_ = std::move(keep_waiting);
  link_.OnPoll(keep_waiting_);
  internal::Request request;
  internal::Seat& own = *request.mutable_join();
  own.set_rank(seat.rank);
  own.set_size(seat.size);
  own.set_host(seat.host);
  own.set_collectives(collectives);
  const auto nested =
      [&](const internal::Call& call) -> absl::StatusOr<std::optional<ScriptLink::Reply>> {
    if (!call.has_share() || seat.rendezvous == nullptr) return std::nullopt;
    ScriptLink::Reply reply;
    ASSIGN_OR_RETURN(*reply.answer.mutable_value(), Share(call.share(), *seat.rendezvous));
    return reply;
  };
  return link_.Ask(std::move(request), nested).status();
}

absl::Status ScriptGroup::Run(Collective::Kind kind, const HostBytes& sent,
                              const HostBytes& received) {
  if (size_ == 1 || sent.bytes.empty()) return absl::OkStatus();
  const absl::Time start = MonotonicNow();
  internal::Request request;
  request.mutable_collective()->set_kind(kind);
  RETURN_IF_ERROR(link_.Ask(std::move(request), nullptr, {sent.view()}).status());
  waited_ += MonotonicNow() - start;
  return link_.ReadReply(received.bytes);
}

absl::Status ScriptGroup::Sum(const HostBytes& values, DType type) {
  // A ring all-reduce passes each rank's part round the ring twice.
  bytes_sent_ += 2 * values.bytes.size() * (size_ - 1) / size_;
  return Run(type == DType::kF64 ? Collective::KIND_SUM_DOUBLES : Collective::KIND_SUM_FLOATS,
             values, values);
}

absl::Status ScriptGroup::AllGather(const HostBytes& whole) {
  bytes_sent_ += whole.bytes.size() / size_ * (size_ - 1);
  return Run(Collective::KIND_ALL_GATHER, whole, whole);
}

absl::Status ScriptGroup::AllToAll(const HostBytes& received, const HostBytes& parts) {
  bytes_sent_ += parts.bytes.size() / size_ * (size_ - 1);
  return Run(Collective::KIND_ALL_TO_ALL, parts, received);
}

absl::Status ScriptGroup::Broadcast(const HostBytes& values) {
  return Run(Collective::KIND_BROADCAST, values, values);
}

}  // namespace regatta
