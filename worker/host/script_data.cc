#include "worker/host/script_data.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/job/encoding.h"
#include "common/job/row_floor.h"
#include "engine/order/test_split.h"

namespace regatta {
namespace {

constexpr uint64_t kMaxScriptSamples = std::numeric_limits<uint32_t>::max();

uint64_t Limited(const v1::JobSpec& job, uint64_t samples) {
  return job.data().has_limit() ? std::min<uint64_t>(samples, job.data().limit()) : samples;
}

// A script makes its scheduler once, and may then train any shard. So all shards count the same
// steps.
StepSpan EqualSteps(const Plan& plan, uint64_t samples, bool data_per_shard, uint64_t from_round,
                    uint64_t round) {
  const v1::JobSpec& job = plan.job();
  const bool whole = IsLocal(job) || data_per_shard;
  return StepsOf(plan, {samples, from_round}, round,
                 whole ? samples : DivideRoundingUp(samples, job.workers().count()));
}

}  // namespace

std::string PackIndices(std::span<const uint32_t> indices) {
  return {reinterpret_cast<const char*>(indices.data()), indices.size_bytes()};
}

uint64_t UsedSamples(const Plan& plan, const internal::Declaration& declared) {
  return Limited(plan.job(), declared.samples());
}

uint64_t CountSteps(const Plan& plan, const internal::Declaration& declared, uint64_t all_samples) {
  uint64_t samples = UsedSamples(plan, declared);
  if (plan.steps_together() && IsLocal(plan.job()))
    samples = all_samples > 0 ? all_samples : samples * plan.job().workers().count();
  if (samples == 0 && plan.epochs > 0) return 0;
  return std::llround(EqualSteps(plan, samples, declared.data_per_shard(), 0, 1).total);
}

void PlaceBatch(const Plan& plan, const StepSpan& steps, const StepSpan& schedule, bool has_end,
                internal::Batch& batch) {
  const auto step_in = [&](const StepSpan& span) {
    // Adding 1e-4 keeps a whole number from being rounded down by floating-point error.
    const double step = std::lerp(span.begin, span.end, batch.progress());
    return static_cast<uint64_t>(std::max(span.begin, std::min(step, span.end - 1)) + 1e-4);
  };
  batch.set_step(step_in(steps));
  const auto last = static_cast<uint64_t>(std::max(schedule.total - 1, 0.0));
  batch.set_schedule_step(has_end ? std::min(step_in(schedule), last) : step_in(schedule));
  if (HasOptimizer(plan.job()))
    batch.set_rate(RateAt(plan.job().optimizer(), schedule, batch.progress()));
}

internal::Batch DescribeBatch(const PlannedBatch& planned, SampleStream& stream) {
  internal::Batch batch;
  batch.set_indices(PackIndices(stream.Slice(planned.begin, planned.end)));
  batch.set_seed(stream.SeedAt(planned.begin));
  batch.set_position(planned.begin);
  batch.set_epoch(planned.begin / stream.epoch_size());
  batch.set_progress(planned.progress);
  return batch;
}

absl::Status ScriptData::CheckFit() const {
  const auto unfit = [](std::string_view why) { return absl::FailedPreconditionError(why); };
  const bool dirichlet = job().data().partition().has_dirichlet();
  if (std::max(declared_.samples(), declared_.test_samples()) > kMaxScriptSamples)
    return unfit(absl::StrCat("a dataset may have at most ", kMaxScriptSamples, " samples."));
  if (own_loop()) {
    if (plan_.exchange != Exchange::kWeights || (plan_.alone && plan_.work.epochs == 0))
      return unfit("run.rounds needs the strategy fedavg. Change the job, or use run.batches.");
    if (IsBalanced(job()) || dirichlet || job().data().has_limit()) {
      return unfit(
          "under run.rounds the script chooses its samples, so data.limit and the partitions "
          "balanced and dirichlet cannot apply. Remove them, or use run.batches.");
    }
    return absl::OkStatus();
  }
  if (declared_.data_per_shard() && (plan_.one_stream || dirichlet)) {
    return unfit(
        "this job deals out the samples of one dataset, and the script gives a function from shard "
        "to dataset. Give one dataset, or use fedavg or the partition local.");
  }
  if (dirichlet && std::cmp_not_equal(declared_.labels_size(), declared_.samples())) {
    return unfit(
        "the partition dirichlet needs the class of each sample, as in "
        "run.batches(dataset, labels=dataset.targets).");
  }
  return absl::OkStatus();
}

void ScriptData::Select(uint32_t format) {
  train_ = FirstIndices(declared_.samples());
  test_ = FirstIndices(declared_.test_samples());
  const double share = job().evaluation().holdout();
  if (!declared_.has_test_samples() && share > 0 && !train_.empty()) {
    // A job that was stored under data format 0 keeps the split that it began with.
    const std::vector<bool> held = format == 0 ? ChooseBySeed(job(), train_.size())
                                               : ChooseByKeys(share, KeysByPosition(train_.size()));
    train_.clear();
    for (uint32_t index = 0; index < held.size(); ++index)
      (held[index] ? test_ : train_).push_back(index);
    if (format != 0) summary_.set_holdout(share);
  }
  train_.resize(Limited(job(), train_.size()));
  tested_ = format == 0 ? FirstIndices(std::min<uint64_t>(test_.size(), EvaluationLimit(job())))
                        : TestedIndices(job(), test_.size());
  for (uint32_t& index : tested_) index = test_[index];
}

absl::StatusOr<ScriptData> ScriptData::Accept(Plan plan, uint32_t format,
                                              internal::Declaration declared, uint32_t min_rows) {
  ScriptData data(std::move(plan));
  data.declared_ = std::move(declared);
  RETURN_IF_ERROR(data.CheckFit());
  const absl::StatusOr<Layout> layout = FromProto(data.declared_.layout());
  if (!layout.ok())
    return absl::FailedPreconditionError(Prefixed("the model", layout.status()).message());
  data.layout_ = *layout;
  data.model_ = Travelling(data.layout_);
  if (format != 0 && format != kDataFormat)
    return absl::FailedPreconditionError("the job reads its data by newer rules. Upgrade Regatta.");
  data.Select(format);

  // The floor is waived for a pooled job on its user's own cluster that trains on the whole of a
  // toy dataset, since such a job singles out no row.
  const bool trial =
      data.declared_.own_cluster() && !IsLocal(data.job()) &&
      RowsDrawnOn(data.plan_, data.train_.size()) == static_cast<double>(data.declared_.samples());
  if (const absl::Status floor =
          CheckTrainingFloor(data.plan_, data.train_.size(), trial ? 0 : min_rows);
      !floor.ok()) {
    return absl::FailedPreconditionError(floor.message());
  }
  data.min_rows_ = min_rows;
  const bool withheld = !data.own_loop() && !data.tested_.empty() && data.tested_.size() < min_rows;
  if (withheld) data.tested_.clear();
  // The coordinator would take zero samples for an empty job, so a script that reads its own data
  // reports one.
  data.summary_.set_train_samples(data.own_loop() ? 1 : data.train_.size());
  data.summary_.set_test_samples(withheld ? 0 : data.test_.size());
  if (data.own_loop() && data.declared_.test_samples() > 0)
    data.summary_.set_evaluates_by_shard(true);
  *data.summary_.mutable_notes() = data.declared_.notes();
  data.summary_.set_evaluation_withheld(withheld);
  data.summary_.set_weights_digest(data.declared_.frozen_digest());
  data.summary_.set_format(format);
  return data;
}

absl::Status ScriptData::CheckShard(uint64_t samples) const {
  if (!declared_.data_per_shard()) return absl::OkStatus();
  const absl::Status floor = CheckTrainingFloor(plan_, Limited(job(), samples), min_rows_);
  return floor.ok() ? floor : absl::FailedPreconditionError(floor.message());
}

Attachments ScriptData::attachments() const {
  Attachments files;
  for (const auto& [name, bytes] : declared_.attachments()) files[AttachmentFor(name)] = bytes;
  return files;
}

internal::Selection ScriptData::Selection() const {
  internal::Selection selection;
  selection.set_train(PackIndices(train_));
  selection.set_test(PackIndices(test_));
  return selection;
}

void ScriptData::SetDigest(uint32_t digest, const std::string& job_id) {
  digest_ = digest;
  if (IsLocal(job())) {
    summary_.set_fingerprint(Crc32(Sha256Hex(absl::StrCat(job_id, "/", digest))) | 1);
  } else {
    summary_.set_digest(digest);
  }
}

SampleStream& ScriptData::StreamOf(uint32_t shard, uint64_t samples) {
  if (plan_.one_stream) shard = 0;
  if (const auto known = streams_.find({shard, samples}); known != streams_.end())
    return known->second;
  std::vector<uint32_t> indices;
  if (declared_.data_per_shard()) {
    // Only one stream is kept, as the shards together may be of any size.
    streams_.clear();
    indices = FirstIndices(Limited(job(), samples));
  } else {
    const std::span<const int32_t> labels = declared_.labels();
    const ShardSplit& split =
        split_ ? *split_
               : split_.emplace(plan_, train_.size(),
                                labels.first(std::min(labels.size(), train_.size())));
    indices = split.IndicesOf(shard);
    for (uint32_t& index : indices) index = train_[index];
  }
  return streams_.try_emplace({shard, samples}, std::move(indices), job().seed(), shard)
      .first->second;
}

StepSpan ScriptData::Steps(uint64_t from_round, uint64_t round) const {
  return EqualSteps(plan_, train_.size(), declared_.data_per_shard(), from_round, round);
}

internal::Batches ScriptData::TestBatches(uint64_t begin, uint64_t end) const {
  end = std::min<uint64_t>(end, tested_.size());
  internal::Batches batches;
  for (uint64_t at = begin; at < end; at += kEvaluationBatch) {
    internal::Batch& batch = *batches.add_batches();
    batch.set_indices(
        PackIndices(std::span(tested_).subspan(at, std::min(kEvaluationBatch, end - at))));
    batch.set_seed(at);
    batch.set_position(at);
    batch.set_progress(static_cast<double>(at - begin) / static_cast<double>(end - begin));
  }
  batches.set_last(true);
  return batches;
}

}  // namespace regatta
