#include "worker/native/trainer/recorder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kReportPeriod = absl::Milliseconds(200);
constexpr absl::Duration kReportTimeout = absl::Seconds(5);

}  // namespace

Recorder::Recorder(HubSession& session, Path spool)
    : stub_(session.stub()),
      session_(session),
      ref_(session.task().ref()),
      spool_(std::move(spool)),
      standing_{.stored_round = session.task().replicate().checkpoint().round()},
      thread_([this] { Run(); }) {}

Recorder::~Recorder() {
  canceller_.Cancel();
  {
    const Lock lock(mu_);
    due_.WakeOne();
  }
  thread_.join();
}

std::shared_ptr<Recorder::Parcel> Recorder::Wrap(const v1::MeshProgress& progress) const {
  auto parcel = std::make_shared<Parcel>();
  *parcel->first.mutable_ref() = ref_;
  *parcel->first.mutable_progress() = progress;
  return parcel;
}

void Recorder::Report(const v1::MeshProgress& progress) {
  const Lock lock(mu_);
  report_ = Wrap(progress);
}

void Recorder::Store(const internal::TrackerState& course, Bundle tensors) {
  const std::shared_ptr<Parcel> parcel = Wrap(course.progress());
  const bool has_tensors = !tensors.layout.empty();
  if (has_tensors) {
    *parcel->first.mutable_metrics() = course.lines();
    *parcel->first.mutable_layout() = ToProto(tensors.layout);
  }
  parcel->tensors = std::move(tensors);
  const Lock lock(mu_);
  const uint64_t best = course.progress().best_eval().round();
  std::erase_if(checkpoints_, [&](const auto& earlier) {
    return has_tensors && earlier->first.has_layout() && earlier->first.progress().round() != best;
  });
  checkpoints_.push_back(parcel);
  due_.WakeOne();
}

Archive::Standing Recorder::standing() const {
  const Lock lock(mu_);
  Standing standing = standing_;
  // A connection that carries tensors takes a minute or more to be given up.
  standing.muted |= MonotonicNow() - moved_at_ > kReportTimeout;
  standing.offered_round = standing.stored_round;
  for (const auto& parcel : checkpoints_)
    standing.offered_round = std::max(standing.offered_round, parcel->first.progress().round());
  return standing;
}

bool Recorder::storing() const {
  const Lock lock(mu_);
  return !checkpoints_.empty();
}

void Recorder::NoteMovement() {
  const Lock lock(mu_);
  moved_at_ = MonotonicNow();
}

absl::Status Recorder::Send(const Parcel& parcel, v1::RecordResponse& response) {
  NoteMovement();
  Canceller::Call call(canceller_,
                       parcel.tensors.layout.empty() ? kReportTimeout : kTransferTimeout);
  const auto writer = stub_.Record(call.context(), &response);
  if (v1::RecordRequest later; writer->Write(parcel.first)) {
    // If the stream closes early, the coordinator's answer says why.
    SendTensors(parcel.tensors.layout, SourceOf(parcel.tensors), *later.mutable_chunk(), [&] {
      NoteMovement();
      return writer->Write(later);
    }).IgnoreError();
  }
  writer->WritesDone();
  return FromGrpc(writer->Finish());
}

void Recorder::Run() {
  Backoff backoff(kRetryPause, absl::Seconds(1));
  for (bool failed = false; canceller_.Pause(failed ? backoff.Next() : absl::ZeroDuration());) {
    std::shared_ptr<const Parcel> parcel;
    {
      Lock lock(mu_);
      if (checkpoints_.empty() && !canceller_.cancelled()) lock.Wait(due_, kReportPeriod);
      parcel = checkpoints_.empty() ? report_ : checkpoints_.front();
    }
    if (parcel == nullptr) continue;
    v1::RecordResponse response;
    const absl::Status status = Send(*parcel, response);
    failed = !status.ok();
    if (!failed) backoff.Reset();
    const Lock lock(mu_);
    moved_at_ = absl::InfiniteFuture();
    standing_.muted = failed;
    standing_.stored_round = std::max(standing_.stored_round, response.checkpoint_round());
    if (MayPass(status) || absl::IsDataLoss(status)) continue;
    if (failed && !absl::IsAborted(status)) {
      standing_.refusal = absl::InvalidArgumentError(
          absl::StrCat("the coordinator refused its checkpoint: ", status.message()));
    }
    std::erase(checkpoints_, parcel);
    if (parcel == report_) report_.reset();
  }
}

}  // namespace regatta
