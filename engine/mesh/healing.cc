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
constexpr size_t kMaxCourseBytes = 1 << 30;
constexpr std::chrono::milliseconds kPoll(10);

class Source final : public HealingSource, public internal::PeerService::Service {
 public:
  Source(Remedy remedy, Appointment appointment)
      : remedy_(std::move(remedy)), appointment_(std::move(appointment)) {}

  ~Source() override {
    appointment_.rendezvous->Cancel();
    if (inviter_.joinable()) inviter_.join();
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Serve(const std::string& host) {
    // A peer's clock may be far ahead.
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
      appointment_.rendezvous->Set(appointment_.key, value).IgnoreError();
    });
    return absl::OkStatus();
  }

  grpc::Status Heal(grpc::ServerContext* /*context*/, const internal::HealRequest* request,
                    grpc::ServerWriter<HealResponse>* writer) override {
    if (Sha256Hex(request->ticket()) != Sha256Hex(ticket_))
      return {grpc::StatusCode::UNAUTHENTICATED, "this needs the attempt's ticket."};
    HealResponse response;
    for (size_t at = 0; at < remedy_.course.size(); at += kPieceBytes) {
      response.set_tracker(remedy_.course.substr(at, kPieceBytes));
      writer->Write(response);
    }
    *response.mutable_layout() = ToProto(remedy_.layout);
    writer->Write(response);
    const auto read = [this](size_t tensor, uint64_t offset, std::span<char> out) {
      std::ranges::copy(remedy_.bytes[tensor].subspan(offset, out.size()), out.begin());
      return Crc32({out.data(), out.size()});
    };
    return ToGrpc(SendTensors(remedy_.layout, read, *response.mutable_chunk(),
                              [&] { return writer->Write(response); }));
  }

 private:
  const Remedy remedy_;
  const Appointment appointment_;
  const std::string ticket_ = NewToken();
  std::unique_ptr<grpc::Server> server_;
  std::thread inviter_;
};

// `next` is null at the end.
absl::Status Take(const std::function<const HealResponse*()>& next, Remedy& into) {
  const HealResponse* response = next();
  for (; response != nullptr && response->has_tracker() && into.course.size() < kMaxCourseBytes;
       response = next())
    into.course += response->tracker();
  if (response == nullptr || !response->has_layout())
    return absl::UnavailableError("it was cut short");
  if (const absl::StatusOr<Layout> layout = FromProto(response->layout());
      !layout.ok() || *layout != into.layout) {
    return absl::FailedPreconditionError(
        "its peer's state has other tensors than its own. Run one version on every worker.");
  }
  const auto next_chunk = [&] {
    return (response = next()) == nullptr ? nullptr : &response->chunk();
  };
  return ReceiveTensors(into.layout, next_chunk, [&](const v1::TensorChunk& chunk) {
    std::ranges::copy(chunk.data(), into.bytes[chunk.tensor()].subspan(chunk.offset()).begin());
    return absl::OkStatus();
  });
}

absl::Status Receive(const Appointment& appointment, Canceller& canceller,
                     std::atomic<uint64_t>& messages, Remedy& into) {
  ASSIGN_OR_RETURN(const std::string value, appointment.rendezvous->Get(appointment.key));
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
                                                                   Remedy remedy,
                                                                   Appointment appointment) {
  auto source = std::make_unique<Source>(std::move(remedy), std::move(appointment));
  RETURN_IF_ERROR(source->Serve(host));
  return source;
}

absl::Status ReceiveRemedy(const Appointment& appointment, absl::Duration patience,
                           const std::function<absl::Status()>& keep_waiting, Remedy& into) {
  Canceller canceller;
  std::atomic<uint64_t> messages = 0;
  std::future<absl::Status> received = std::async(
      std::launch::async, [&] { return Receive(appointment, canceller, messages, into); });
  absl::Time give_up = MonotonicNow() + patience;
  for (uint64_t seen = 0; received.wait_for(kPoll) != std::future_status::ready;) {
    if (const uint64_t now = messages; std::exchange(seen, now) != now)
      give_up = MonotonicNow() + patience;
    absl::Status waited = MonotonicNow() < give_up
                              ? keep_waiting()
                              : absl::UnavailableError("its peer's state does not arrive");
    if (waited.ok()) continue;
    appointment.rendezvous->Cancel();
    canceller.Cancel();
    received.wait();
    return waited;
  }
  absl::Status status = received.get();
  if (status.ok() || absl::IsFailedPrecondition(status)) return status;
  return absl::UnavailableError(
      absl::StrCat("its peer's state did not arrive: ", status.message()));
}

}  // namespace regatta
