#include "worker/native/training/workload.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/job/encoding.h"
#include "common/job/row_floor.h"
#include "common/job/traits.h"
#include "worker/native/data/format0.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/site_floor.h"
#include "worker/native/data/sources.h"
#include "worker/native/data/subset.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/pretrained/config.h"
#include "worker/native/training/saved_sample.h"

namespace regatta {
namespace {

absl::Status LoadPretrained(Workload& workload, DataContext& context) {
  v1::JobSpec& spec = workload.spec;
  ASSIGN_OR_RETURN(context.pretrained, LocatePretrained(spec.model().pretrained(), context));
  ASSIGN_OR_RETURN(*spec.mutable_model(), ReadArchitecture(spec, context.pretrained));
  if (spec.data().sequence_length() > PositionsOf(spec)) {
    return absl::InvalidArgumentError(absl::StrCat("it takes at most ", PositionsOf(spec),
                                                   " tokens. Lower data.sequence_length, which is ",
                                                   spec.data().sequence_length(), "."));
  }
  ASSIGN_OR_RETURN(workload.pretrained, PretrainedWeights::Map(context.pretrained, context));
  return workload.pretrained->KeepOwnHead(*spec.mutable_model());
}

// A copy of the job whose training data is the reference samples, with none held out.
absl::StatusOr<v1::JobSpec> ReferenceJob(v1::JobSpec spec, const DataContext& context) {
  std::string path = spec.strategy().personalized().trust().predictions().path();
  v1::Data& data = *spec.mutable_data();
  if (path.empty() && data.has_tokens()) {
    ASSIGN_OR_RETURN(const Path folder, context.ResolveForShard(data.tokens().path()));
    const Path inner = folder / absl::StrCat(spec.workers().count()) / "ref.bin";
    path = Exists(inner) ? inner : folder / "ref.bin";
  }
  if (!path.empty()) {
    const auto* kind = v1::Data::descriptor()->FindFieldByName(KindOf(data));
    google::protobuf::Message& source = *v1::Data::GetReflection()->MutableMessage(&data, kind);
    source.GetReflection()->SetString(&source, kind->message_type()->FindFieldByName("path"), path);
    if (const auto* test = kind->message_type()->FindFieldByName("test_path"))
      source.GetReflection()->ClearField(&source, test);
  }
  data.clear_limit();
  spec.mutable_evaluation()->set_holdout(0);
  return spec;
}

absl::StatusOr<Samples> LoadReference(const Workload& workload, DataContext context) {
  const v1::JobSpec& spec = workload.spec;
  const v1::Trust::Predictions& settings = spec.strategy().personalized().trust().predictions();
  const auto first = [&](const Samples& samples) {
    return Subset(samples, FirstIndices(std::min<size_t>(samples.size(),
                                                         settings.batches() * spec.batch_size())));
  };
  if (!IsLocal(spec) && !settings.has_path()) return first(workload.data.train);
  ASSIGN_OR_RETURN(const v1::JobSpec job, ReferenceJob(spec, context));
  // With a slot that no client has, synthetic reference samples differ from every client's.
  context.slot = spec.workers().count();
  ASSIGN_OR_RETURN(const Dataset data, LoadDataset(job, context));
  if (data.train.shape != workload.data.train.shape) {
    return absl::InvalidArgumentError("its samples have another shape than the job's.");
  }
  return first(data.train);
}

// How many of its `rows` a client holds out to validate on. A site sends no scores of fewer rows
// than its floor, so it holds out that many if it then has as many left to train on.
size_t ValidationRows(const v1::JobSpec& spec, size_t rows, size_t floor) {
  const v1::Personalized& settings = spec.strategy().personalized();
  const double share = settings.validation_holdout() * static_cast<double>(rows);
  const size_t held = std::clamp<size_t>(std::llround(share), 1, rows - 1);
  const bool sends_scores = settings.trust().has_validation() && HasFloor(spec);
  return sends_scores && rows >= 2 * floor ? std::max(held, floor) : held;
}

// Pooled test samples are split as the training samples are, so a client is tested on its own kind.
void KeepOwnSamples(const v1::JobSpec& spec, uint32_t client, uint32_t floor, Dataset& data) {
  if (!IsLocal(spec)) {
    for (Samples* part : {&data.train, &data.test})
      *part = Subset(*part, ShardSplit(Plan(spec), part->size(), part->labels).IndicesOf(client));
  }
  if (!Validates(spec) || data.validation.size() > 0 || data.train.size() < 2) return;
  std::vector<uint32_t> order = FirstIndices(data.train.size());
  Random(spec.seed(), Stream::kValidation, {client}).Shuffle(order);
  const size_t held = ValidationRows(spec, order.size(), floor);
  std::ranges::sort(std::span(order).subspan(held));
  data.validation = Subset(data.train, std::span(order).first(held));
  data.train = Subset(data.train, std::span(order).subspan(held));
}

// Checks whether there are files for a shard beyond `workers.count`. That count is 1 by default,
// which would leave out every shard but the first, and is an error. A job that sets a higher count
// may mean to leave shards out, and gets a note.
absl::StatusOr<std::string> CheckNoOtherShard(const v1::JobSpec& spec, DataContext context) {
  context.slot = spec.workers().count();
  for (const std::string& path : DataPathsOf(spec)) {
    if (context.format0 != nullptr || !absl::StrContains(path, kShardPlaceholder)) continue;
    const absl::StatusOr<Path> next = context.ResolveForShard(path);
    if (!next.ok() || !Exists(*next)) continue;
    if (context.slot > 1)
      return absl::StrCat("left out, as workers.count is ", context.slot, ": the files of shard ",
                          context.slot, " and any later");
    return absl::InvalidArgumentError(absl::StrCat(
        next->string(), " would be left out, as the job has one shard. Set workers.count, or to ",
        "train on one site alone name its file without ", kShardPlaceholder, "."));
  }
  return "";
}

absl::Status SummarizeData(const DataContext& context, Workload& workload) {
  v1::DataSummary& summary = workload.summary = Summarize(workload.data);
  ASSIGN_OR_RETURN(const uint32_t fingerprint,
                   FingerprintOf(workload.data, summary.digest(), context.tick));
  summary.set_fingerprint(fingerprint);
  ASSIGN_OR_RETURN(const std::string note, CheckNoOtherShard(workload.spec, context));
  if (!note.empty()) summary.add_notes(note);
  if (context.format0 != nullptr) StripToFormat0(summary);
  return summary.ByteSizeLong() <= kMaxSummaryBytes ? absl::OkStatus() : TooMuchToDescribe(summary);
}

// Counts each class's rows, for "class_weights": "balanced".
absl::Status CountClasses(uint32_t min_rows, Workload& workload) {
  auto& counts = *workload.summary.mutable_class_counts();
  counts.Resize(static_cast<int>(workload.summary.classes()), 0);
  for (const int32_t label : workload.data.train.labels) {
    if (label >= 0 && label < counts.size()) ++counts[label];
  }
  const auto too_few = [&](uint64_t rows) { return rows > 0 && rows < min_rows; };
  if (!HasFloor(workload.spec) || std::ranges::none_of(counts, too_few)) return absl::OkStatus();
  return BelowFloor("class_weights: the count of a class would be about", min_rows,
                    "Give the weights as a list");
}

absl::Status AddReference(const DataContext& context, Workload& workload) {
  ASSIGN_OR_RETURN(workload.reference, LoadReference(workload, context));
  Dataset alone{workload.reference, {}};
  uint32_t digest = Summarize(alone).digest();
  if (context.format0 == nullptr) {
    ASSIGN_OR_RETURN(digest, FingerprintOf(alone, digest, context.tick));
  }
  workload.summary.set_reference_digest(digest);
  return absl::OkStatus();
}

absl::Status ApplyFloor(uint32_t min_rows, Workload& workload) {
  const v1::JobSpec& spec = workload.spec;
  Dataset& data = workload.data;
  if (!HasFloor(spec)) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRowFloor(Plan(spec), data, min_rows));
  RETURN_IF_ERROR(CheckReferenceFloor(workload.reference, min_rows));
  const v1::Trust& trust = spec.strategy().personalized().trust();
  workload.least_scored_rows = min_rows;
  workload.withholds_scores =
      trust.has_validation() && IsTooFew(data.validation, data.validation.size(), min_rows);
  const bool withholds_test = IsTooFew(data.test, EvaluationLimit(spec), min_rows);
  workload.summary.set_evaluation_withheld(withholds_test || workload.withholds_scores);
  if (!withholds_test) return absl::OkStatus();
  data.test = Subset(data.test, {});
  // Clients that share their data must go on agreeing on its size.
  if (IsLocal(spec) || !Plan(spec).personalized()) workload.summary.clear_test_samples();
  return absl::OkStatus();
}

}  // namespace

v1::DataSummary Workload::PublicSummary() const {
  v1::DataSummary shown = summary;
  if (IsLocal(spec)) shown.clear_digest();
  return shown;
}

absl::Status Workload::Adopt(const v1::DataSummary& agreed) {
  // If the agreed test data is empty, another worker withholds the evaluation of the data that they
  // share.
  if (!IsLocal(spec) && agreed.test_samples() == 0) data.test = Subset(data.test, {});
  RETURN_IF_ERROR(Encode(agreed, data));
  return EncodeInputs(agreed, reference);
}

absl::StatusOr<Workload> LoadWorkload(const v1::JobSpec& spec,
                                      const internal::TrainerConfig& config, uint32_t slot,
                                      const std::function<void()>& tick,
                                      const v1::DataSummary* stored) {
  DataContext context{.data_dir = config.data_dir(),
                      .allow_any_path = config.allow_any_path(),
                      .cache_dir = config.cache_dir(),
                      .mirror = config.data_mirror(),
                      .slot = IsLocal(spec) ? slot : 0,
                      .tick = tick,
                      .decode_sample = DecodeSample,
                      .secret_paths = {config.secret_paths().begin(), config.secret_paths().end()},
                      .min_rows = config.min_rows(),
                      .public_models_only = config.public_models_only(),
                      .spared_rows = HidesData(spec) ? std::max(config.min_rows(), 1U) - 1 : 0,
                      .format0 = stored != nullptr && stored->format() == 0 ? stored : nullptr};
  ForgetWatchedFiles();
  Workload workload;
  workload.spec = spec;
  if (spec.model().has_pretrained())
    RETURN_IF_ERROR(Prefixed("model.pretrained", LoadPretrained(workload, context)));
  ASSIGN_OR_RETURN(workload.data, LoadDataset(workload.spec, context));
  RETURN_IF_ERROR(SummarizeData(context, workload));
  if (BalancesClasses(spec)) RETURN_IF_ERROR(CountClasses(config.min_rows(), workload));
  if (workload.pretrained) {
    workload.summary.set_weights_digest(workload.pretrained->digest());
    // The hub's cache names a model's folder after its commit.
    if (spec.model().pretrained().has_hub())
      workload.summary.set_base_commit(workload.pretrained->folder().filename().string());
    *workload.summary.mutable_architecture() = workload.spec.model();
  }
  if (spec.strategy().personalized().trust().has_predictions())
    RETURN_IF_ERROR(Prefixed("trust.predictions.path", AddReference(context, workload)));
  // A job that an earlier format began keeps the split with which it has trained so far.
  const uint32_t floor = context.format0 == nullptr ? config.min_rows() : 0;
  if (Plan(spec).personalized()) KeepOwnSamples(spec, slot, floor, workload.data);
  if (context.format0 == nullptr) SampleTests(spec, workload.data.test);
  RETURN_IF_ERROR(ApplyFloor(config.min_rows(), workload));
  return workload;
}

}  // namespace regatta
