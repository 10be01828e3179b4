#include "worker/host/script_round.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/job/row_floor.h"
#include "common/job/traits.h"
#include "engine/hub/compression.h"

namespace regatta {
namespace {

// Limits on one list of batches. They are large, because a script's loader is idle between two
// lists.
constexpr int kMostBatches = 1024;
constexpr uint64_t kMostIndices = 1 << 24;
// The share of a script's time that goes into snapshots. An external model has the same share as a
// trainer.
constexpr double kScriptSnapshotShare = 0.003;

bool CarriesUnsent(const Plan& plan) {
  return CodecOf(plan.job()) != Codec::kNone && plan.sync_every > 0;
}

SnapshotFile SnapshotOf(const HubSession& session, const ScriptData& data) {
  const v1::Task& task = session.task();
  const std::string& path = session.daemon().config().snapshot_path();
  std::string key = absl::StrCat(session.assignment().job_id(), "/", data.digest(), "/",
                                 task.train().resume_key());
  const uint64_t bytes = TotalBytes(data.model());
  return IsScript(session.job()) ? SnapshotFile(path, std::move(key), bytes, kScriptSnapshotShare)
                                 : SnapshotFile(path, std::move(key), bytes);
}

}  // namespace

size_t UnsentBytes(const Plan& plan, const Layout& model) {
  return CarriesUnsent(plan) ? CompressedValues(model) * sizeof(float) : 0;
}

std::string_view ScriptPartOf(std::string_view state, const Plan& plan, const Layout& model) {
  return state.substr(0, state.size() - std::min(state.size(), UnsentBytes(plan, model)));
}

ScriptRound::ScriptRound(HubSession& session, ScriptData& data, ShardStates& states)
    : session_(session), data_(data), states_(states), snapshot_(SnapshotOf(session, data)) {}

absl::StatusOr<std::vector<std::string_view>> ScriptRound::Begin(internal::Duty& duty) {
  const v1::JobSpec& job = session_.job();
  ASSIGN_OR_RETURN(state_, states_.Load(UnsentBytes(session_.plan(), data_.model())));
  std::vector<std::string_view> raw = {ScriptPartOf(state_, session_.plan(), data_.model())};
  if (CodecOf(job) != Codec::kNone) unsent_.resize(CompressedValues(data_.model()));
  std::string_view(state_)
      .substr(raw[0].size())
      .copy(reinterpret_cast<char*>(unsent_.data()), unsent_.size() * sizeof(float));
  // A snapshot has the model, then the script's state, and then its Work.
  resumed_ = snapshot_.Load();
  if (resumed_ && resumed_->layout.size() == data_.model().size() + 2 &&
      std::ranges::equal(data_.model(), std::span(resumed_->layout).first(data_.model().size())) &&
      skipped_.ParseFromString(resumed_->values.back())) {
    raw.assign(resumed_->values.begin(), resumed_->values.end() - 1);
    *duty.mutable_resumed() = skipped_;
    session_.daemon().Note({absl::StrCat(SnapshotFile::kRestored, ", at step ", skipped_.steps())});
  }
  duty.set_state_bytes(raw.back().size());
  const v1::Task::Train& task = session_.task().train();
  duty.set_seed(Random(job.seed(), Stream::kAugmentation, {task.shard(), task.round()}).Next());
  start_ = MonotonicNow();
  return raw;
}

internal::Batch ScriptRound::Describe(const PlannedBatch& planned, SampleStream& stream) const {
  const Plan& plan = session_.plan();
  const v1::Task::Train& task = session_.task().train();
  const StepSpan steps =
      IsScript(plan.job())
          ? data_.Steps(task.from_round(), task.round())
          : StepsOf(plan, {session_.assignment().data().train_samples(), task.from_round()},
                    task.round(), stream.epoch_size());
  internal::Batch batch = DescribeBatch(planned, stream);
  PlaceBatch(plan, steps, steps, /*has_end=*/false, batch);
  return batch;
}

absl::StatusOr<internal::Batches> ScriptRound::NextBatches(uint64_t samples) {
  state_ = {};
  resumed_.reset();
  SampleStream& stream = data_.StreamOf(session_.task().train().shard(), samples);
  const uint64_t epoch_size = std::max<uint64_t>(stream.epoch_size(), 1);
  Round& round =
      round_ ? *round_
             : round_.emplace(session_.plan(), session_.task().train(), stream.epoch_size());
  internal::Batches page;
  page.set_next_epoch(round.span().end() / epoch_size);
  // The next lease of samples is taken only once the last one has been trained, as that measures
  // the worker's speed.
  for (uint64_t indices = 0;
       page.batches().empty() ||
       (!round.WantedLease() && indices < kMostIndices && page.batches_size() < kMostBatches);) {
    ASSIGN_OR_RETURN(const std::optional<PlannedBatch> planned, session_.NextBatch(round));
    page.set_last(!planned);
    if (!planned) break;
    if (planned_++ < skipped_.steps()) continue;
    if (planned_ == 1)
      page.set_opens_epoch(planned->begin - planned->begin % epoch_size >= round.span().begin());
    *page.add_batches() = Describe(*planned, stream);
    indices += planned->end - planned->begin;
  }
  return page;
}

bool ScriptRound::SnapshotDue() {
  snapshot_asked_ = MonotonicNow();
  return snapshot_.Due();
}

void ScriptRound::SaveSnapshot(const internal::Work& work, const HostTensors& model,
                               std::string_view state) {
  const std::string progress = work.SerializeAsString();
  TensorViews all = model.View();
  all.AddBytes("task/state", v1::TENSOR_ROLE_SHARD_STATE, state);
  all.AddBytes("task/work", v1::TENSOR_ROLE_SHARD_STATE, progress);
  const absl::Status saved = snapshot_.Save(all.layout, all.Source(), snapshot_asked_);
  if (!saved.ok()) session_.daemon().Note({std::string(saved.message())});
}

absl::Status ScriptRound::Commit(const internal::Work& work, uint32_t min_rows,
                                 const HostTensors& global, const HostTensors& model,
                                 std::string state, std::string_view portable) {
  const v1::JobSpec& job = session_.job();
  v1::TaskResult result = work.result();
  WithholdGradientNorm(min_rows, result);
  result.set_shard_samples(round_ ? round_->Result().shard_samples() : result.samples());
  if (result.samples() > skipped_.result().samples()) {
    result.set_samples_per_second(
        static_cast<double>(result.samples() - skipped_.result().samples()) /
        absl::ToDoubleSeconds(MonotonicNow() - start_));
  }
  session_.Enter("sending");
  if (result.samples() == 0) return session_.Commit(result, {}, nullptr, global.View());
  HostTensors compressed;
  TensorViews update = model.View();
  if (CodecOf(job) != Codec::kNone) {
    compressed = Compress(CodecOf(job), global.View(), update, unsent_);
    update = compressed.View();
  }
  if (CarriesUnsent(session_.plan()))
    state.append(reinterpret_cast<const char*>(unsent_.data()), unsent_.size() * sizeof(float));
  RETURN_IF_ERROR(states_.Store(state, portable, result, update));
  absl::Status sent = session_.Commit(result, update.layout, update.Source(), global.View());
  // After a rejection, the next try must not start from what was rejected.
  if (absl::IsInvalidArgument(sent)) Discard(session_.daemon().config().snapshot_path());
  return sent;
}

}  // namespace regatta
