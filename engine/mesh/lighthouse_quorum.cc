#include "engine/mesh/lighthouse_quorum.h"

#include "absl/strings/str_cat.h"
#include "engine/mesh/probe_port.h"

namespace regatta {

namespace {

// Its calls are repeated until they succeed, the group is over, or it is cancelled.
class LighthouseRendezvous final : public Rendezvous {
 public:
  // `group` has no key or value.
  LighthouseRendezvous(std::shared_ptr<v1::MeshService::Stub> stub, v1::ShareRequest group)
      : stub_(std::move(stub)), group_(std::move(group)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    v1::ShareRequest request = group_;
    request.set_key(key);
    request.set_value(value);
    return Share(request).status();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    v1::ShareRequest request = group_;
    request.set_key(key);
    return Share(request);
  }

  void Cancel() override { canceller_.Cancel(); }

 private:
  absl::StatusOr<std::string> Share(const v1::ShareRequest& request) {
    absl::Status status;
    do {
      v1::ShareResponse response;
      status = FromGrpc(
          stub_->Share(Canceller::Call(canceller_, kCallTimeout).context(), request, &response));
      if (response.has_value()) return response.value();
    } while (status.ok() || (MayPass(status) && canceller_.Pause(kRetryPause)));
    return status;
  }

  std::shared_ptr<v1::MeshService::Stub> stub_;
  v1::ShareRequest group_;
  Canceller canceller_;
};

}  // namespace

LighthouseQuorum::LighthouseQuorum(Options options)
    : options_(std::move(options)), stub_(v1::MeshService::NewStub(Dial(options_.lighthouse))) {}

void LighthouseQuorum::Close() {
  canceller_.Cancel();
  if (thread_.joinable()) thread_.join();
}

void LighthouseQuorum::StayConnected() {
  do {
    const absl::Status ended = Converse();
    if (MayPass(ended)) continue;
    v1::ReplicateResponse nothing;
    if (!ended.ok() && !absl::IsAborted(ended))
      nothing.set_expelled(absl::StrCat("the lighthouse refuses it: ", ended.ToString()));
    Publish(std::move(nothing));
  } while (canceller_.Pause(kRetryPause));
}

absl::Status LighthouseQuorum::Converse() {
  Canceller::Call call(canceller_);
  const std::unique_ptr<Stream> stream = stub_->Replicate(call.context());
  {
    const Lock lock(writing_);
    stream_ = stream.get();
    stream_->Write(request_);
  }
  for (v1::ReplicateResponse response; stream->Read(&response);) {
    if (response.unchanged()) continue;
    if (response.has_attempt() && response.attempt().participants().empty()) {
      const Replica::Response before = Await(nullptr, absl::ZeroDuration());
      *response.mutable_attempt()->mutable_participants() = before->attempt().participants();
      *response.mutable_attempt()->mutable_dealt() = before->attempt().dealt();
    }
    if (response.over()) call.context()->TryCancel();
    Publish(std::exchange(response, {}));
  }
  {
    const Lock lock(writing_);
    stream_ = nullptr;
  }
  return FromGrpc(stream->Finish());
}

void LighthouseQuorum::Publish(v1::ReplicateResponse response) {
  const Lock lock(mu_);
  latest_ = std::make_shared<v1::ReplicateResponse>(std::move(response));
  arrived_.WakeOne();
}

absl::Status LighthouseQuorum::Send(const v1::ReplicateRequest& request) {
  const Lock lock(writing_);
  request_ = request;
  if (stream_ != nullptr) stream_->Write(request_);
  if (!thread_.joinable()) thread_ = std::thread([this] { StayConnected(); });
  return absl::OkStatus();
}

Replica::Response LighthouseQuorum::Await(const Replica::Response& seen, absl::Duration limit) {
  Lock lock(mu_);
  if (latest_ == seen && limit > absl::ZeroDuration()) lock.Wait(arrived_, limit);
  return latest_;
}

std::shared_ptr<Rendezvous> LighthouseQuorum::RendezvousOf(const v1::Attempt& attempt) const {
  const Lock lock(writing_);
  v1::ShareRequest request;
  request.set_job_id(request_.job_id());
  request.set_term(request_.term());
  request.set_group(attempt.group());
  request.set_quorum_key(request_.quorum_key());
  return std::make_shared<LighthouseRendezvous>(stub_, std::move(request));
}

std::optional<Seat> LighthouseQuorum::SeatIn(const v1::Attempt& attempt, int rank) {
  return Seat{rank, attempt.participants_size(), options_.host, RendezvousOf(attempt)};
}

RendezvousKey LighthouseQuorum::HealingKey(const v1::Attempt& attempt, int source) const {
  return {RendezvousOf(attempt), absl::StrCat("heal/", attempt.number(), "/", source)};
}

absl::StatusOr<std::unique_ptr<HealingSource>> LighthouseQuorum::Offer(const v1::Attempt& attempt,
                                                                       int rank,
                                                                       CommittedState state) {
  return HealingSource::Open(options_.host, std::move(state), HealingKey(attempt, rank));
}

absl::StatusOr<CommittedState> LighthouseQuorum::Receive(const v1::Attempt& attempt, int source,
                                                         const KeepWaiting& keep_waiting) {
  return ReceiveState(HealingKey(attempt, source), options_.patience, keep_waiting);
}

absl::StatusOr<std::vector<size_t>> LighthouseQuorum::Probe(const v1::Attempt& attempt,
                                                            const KeepWaiting& keep_waiting) {
  std::vector<std::string> addresses;
  for (const auto& peer : attempt.participants()) addresses.push_back(peer.replica().address());
  return FindUnreachable(addresses, keep_waiting);
}

}  // namespace regatta
