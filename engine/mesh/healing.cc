#include "engine/mesh/healing.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/rpc/address.h"
#include "common/rpc/client.h"
#include "common/security/certificates.h"
#include "common/security/tokens.h"
#include "regatta/internal/peer.grpc.pb.h"

namespace regatta {
namespace {

using internal::HealResponse;

constexpr const char* kPeerName = "peer";
constexpr size_t kPieceBytes = 1 << 20;
constexpr size_t kMaxTrackerBytes = 1 << 30;
constexpr std::chrono::milliseconds kHealingPoll(10);

class Source final : public HealingSource, public internal::PeerService::Service {
 public:
  Source(CommittedState state, RendezvousKey place)
      : tracker_(state.tracker.SerializeAsString()),
        tensors_(std::move(state.tensors)),
        place_(std::move(place)) {}

  ~Source() override {
    place_.rendezvous->Cancel();
    if (inviter_.joinable()) inviter_.join();
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Serve(const std::string& host) {
    // The certificate lasts a year, because a peer's clock may be far ahead.
    ASSIGN_OR_RETURN(const KeyPair pair,
                     MakeSelfSigned({kPeerName, absl::Now() + absl::Hours(24 * 365), {kPeerName}}));
    grpc::SslServerCredentialsOptions tls;
    tls.pem_key_cert_pairs.push_back({pair.key, pair.certificate});
    grpc::ServerBuilder builder;
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.SetMaxReceiveMessageSize(1024);
    Address address{host, 0};
    builder.AddListeningPort(address.ToString(), grpc::SslServerCredentials(tls), &address.port);
    server_ = builder.RegisterService(this).BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("it cannot listen for peers on " + host);
    internal::Invitation invitation;
    invitation.set_address(address.ToString());
    invitation.set_certificate(pair.certificate);
    invitation.set_ticket(ticket_);
    // If this fails the attempt is over, or the peers will end it.
    inviter_ = std::thread([this, value = invitation.SerializeAsString()] {
      place_.rendezvous->Set(place_.key, value).IgnoreError();
    });
    return absl::OkStatus();
  }

  grpc::Status Heal(grpc::ServerContext* /*context*/, const internal::HealRequest* request,
                    grpc::ServerWriter<HealResponse>* writer) override {
    if (Sha256Hex(request->ticket()) != Sha256Hex(ticket_))
      return {grpc::StatusCode::UNAUTHENTICATED, "this needs the attempt's ticket."};
    HealResponse response;
    for (size_t at = 0; at < tracker_.size(); at += kPieceBytes) {
      response.set_tracker(tracker_.substr(at, kPieceBytes));
      writer->Write(response);
    }
    *response.mutable_layout() = ToProto(tensors_.layout);
    writer->Write(response);
    return ToGrpc(SendTensors(tensors_.layout, ChunksOf(tensors_), *response.mutable_chunk(),
                              [&] { return writer->Write(response); }));
  }

 private:
  const std::string tracker_;
  const TensorSource tensors_;
  const RendezvousKey place_;
  const std::string ticket_ = NewToken();
  std::unique_ptr<grpc::Server> server_;
  std::thread inviter_;
};

// `next` is null at the end.
absl::Status Take(const std::function<const HealResponse*()>& next, CommittedState& into) {
  const HealResponse* response = next();
  std::string tracker;
  for (; response != nullptr && response->has_tracker() && tracker.size() < kMaxTrackerBytes;
       response = next())
    tracker += response->tracker();
  if (response == nullptr || !response->has_layout() || !into.tracker.ParseFromString(tracker))
    return absl::UnavailableError("it was cut short");
  ASSIGN_OR_RETURN(const Layout layout, FromProto(response->layout()));
  const auto next_chunk = [&] {
    return (response = next()) == nullptr ? nullptr : &response->chunk();
  };
  ASSIGN_OR_RETURN(into.tensors, ReceiveAll(layout, next_chunk));
  return absl::OkStatus();
}

absl::Status Receive(const RendezvousKey& place, Canceller& canceller,
                     std::atomic<uint64_t>& messages, CommittedState& into) {
  ASSIGN_OR_RETURN(const std::string value, place.rendezvous->Get(place.key));
  internal::Invitation invitation;
  if (!invitation.ParseFromString(value) || !ParseAddress("", invitation.address()).ok())
    return absl::UnavailableError("the invitation is malformed");
  const auto stub = internal::PeerService::NewStub(
      DialPinned(invitation.address(), invitation.certificate(), kPeerName));
  internal::HealRequest request;
  request.set_ticket(invitation.ticket());
  Canceller::Call call(canceller);
  const auto reader = stub->Heal(call.context(), request);
  HealResponse response;
  const auto next = [&] {
    ++messages;
    return reader->Read(&response) ? &response : nullptr;
  };
  return FinishReading(*call.context(), *reader, Take(next, into));
}

}  // namespace

absl::StatusOr<std::unique_ptr<HealingSource>> HealingSource::Open(const std::string& host,
                                                                   CommittedState state,
                                                                   RendezvousKey place) {
  auto source = std::make_unique<Source>(std::move(state), std::move(place));
  RETURN_IF_ERROR(source->Serve(host));
  return source;
}

absl::StatusOr<CommittedState> ReceiveState(const RendezvousKey& place, absl::Duration patience,
                                            const std::function<absl::Status()>& keep_waiting) {
  CommittedState into;
  Canceller canceller;
  std::atomic<uint64_t> messages = 0;
  std::future<absl::Status> received =
      std::async(std::launch::async, [&] { return Receive(place, canceller, messages, into); });
  absl::Time give_up = MonotonicNow() + patience;
  for (uint64_t seen = 0; received.wait_for(kHealingPoll) != std::future_status::ready;) {
    if (const uint64_t now = messages; std::exchange(seen, now) != now)
      give_up = MonotonicNow() + patience;
    absl::Status waited = MonotonicNow() < give_up
                              ? keep_waiting()
                              : absl::UnavailableError("its peer's state does not arrive");
    if (waited.ok()) continue;
    place.rendezvous->Cancel();
    canceller.Cancel();
    received.wait();
    return waited;
  }
  const absl::Status status = received.get();
  if (status.ok()) return into;
  return absl::UnavailableError(
      absl::StrCat("its peer's state did not arrive: ", status.message()));
}

}  // namespace regatta
