#include "tests/simulation/fake_recorder.h"

#include "absl/strings/str_cat.h"

namespace regatta::simulation {

std::shared_ptr<FakeRecorder::Record> FakeRecorder::RecordOf(
    const v1::MeshProgress& progress) const {
  auto record = std::make_shared<Record>();
  *record->request.mutable_ref() = ref_;
  *record->request.mutable_progress() = progress;
  return record;
}

void FakeRecorder::Report(const v1::MeshProgress& progress) {
  report_ = RecordOf(progress);
  SendNext();
}

void FakeRecorder::Store(const internal::TrackerState& state, std::optional<uint32_t> model) {
  const std::shared_ptr<Record> record = RecordOf(state.progress());
  if (model) {
    *record->request.mutable_metrics() = state.lines();
    record->upload = std::make_shared<std::string>(absl::StrCat(*model));
    std::erase_if(checkpoints_, [best = state.progress().best_eval().round()](const auto& earlier) {
      return earlier->upload != nullptr && earlier->request.progress().round() != best;
    });
  }
  checkpoints_.push_back(record);
  SendNext();
}

ArchiveStanding FakeRecorder::standing() const {
  const bool overdue = called_at_ && host_.loop.now() - *called_at_ > kTick;
  ArchiveStanding standing{stored_round_, stored_round_, failed_ || overdue};
  for (const auto& record : checkpoints_)
    standing.offered_round = std::max(standing.offered_round, record->request.progress().round());
  return standing;
}

void FakeRecorder::SendNext() {
  const std::shared_ptr<Record> record = storing() ? checkpoints_.front() : report_;
  if (record == nullptr || called_at_) return;
  called_at_ = host_.loop.now();
  host_.call(ref_,
             [record, weak = weak_from_this(), &loop = host_.loop,
              &tally = host_.wire.tally](Job& job) -> Action {
               const absl::Status status = job.Record(record->request, record->upload, loop.now());
               Require(!absl::IsInvalidArgument(status), "a sound checkpoint is accepted");
               if (status.ok() && record->request.progress().paused())
                 ++tally["a mesh was stored for a pause"];
               const uint64_t stored = status.ok() ? job.progress().value().round() : 0;
               return [record, weak, status, stored] {
                 if (const auto self = weak.lock()) self->OnAnswer(record, status, stored);
               };
             });
}

void FakeRecorder::OnAnswer(const std::shared_ptr<Record>& record, const absl::Status& status,
                            uint64_t stored_round) {
  called_at_.reset();
  failed_ = !status.ok();
  stored_round_ = std::max(stored_round_, stored_round);
  if (!absl::IsUnavailable(status)) {
    std::erase(checkpoints_, record);
    if (record == report_) report_.reset();
  }
  SendNext();
}

}  // namespace regatta::simulation
