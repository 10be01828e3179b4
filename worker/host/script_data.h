#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/schedule.h"
#include "common/results/attachments.h"
#include "common/tensor/layout.h"
#include "engine/order/batch_plan.h"
#include "engine/order/samples.h"
#include "regatta/internal/host.pb.h"

namespace regatta {

// Packs indices as host.proto carries them: an array of little-endian uint32.
std::string PackIndices(std::span<const uint32_t> indices);

// How many of the declared training samples the job uses.
uint64_t UsedSamples(const Plan& plan, const internal::Declaration& declared);
// The number of steps in the whole job, for a script's scheduler. Under `ddp` and `fsdp` with local
// data it follows from `all_samples`, the total of all the sites. If that is zero, the sites are
// assumed to be of equal size.
uint64_t CountSteps(const Plan& plan, const internal::Declaration& declared,
                    uint64_t all_samples = 0);

// Sets the batch's step, its step in the script's schedulers, and the learning rate of the job's
// optimizer if there is one. The batch lies the fraction `batch.progress()` into a round that
// covers `steps`, and that covers `schedule` in the schedule.
void PlaceBatch(const Plan& plan, const StepSpan& steps, const StepSpan& schedule, bool has_end,
                internal::Batch& batch);
// Fills in all of a batch except what PlaceBatch sets.
internal::Batch DescribeBatch(const PlannedBatch& planned, SampleStream& stream);

// The model and the samples that a script has declared, as one job uses them. The samples
// themselves never reach the host.
class ScriptData {
 public:
  // FailedPrecondition if the model or the samples do not suit the job, or if the site's floor of
  // `min_rows` forbids the job. `format` is that of the job's DataSummary.
  static absl::StatusOr<ScriptData> Accept(Plan plan, uint32_t format,
                                           internal::Declaration declared, uint32_t min_rows);

  // `layout` has all the tensors, and `model` has those that are not frozen.
  const Layout& layout() const { return layout_; }
  const Layout& model() const { return model_; }
  bool own_loop() const { return declared_.own_loop(); }
  internal::Selection Selection() const;
  Attachments attachments() const;

  // `digest` is the script's digest of the selected samples.
  void SetDigest(uint32_t digest, const std::string& job_id);
  uint32_t digest() const { return digest_; }
  const v1::DataSummary& summary() const { return summary_; }

  // CheckShard checks a shard against the floor on rows, and StreamOf gives the order of its
  // samples. `samples` is the shard's size, and counts only where each shard has data of its own.
  absl::Status CheckShard(uint64_t samples) const;
  SampleStream& StreamOf(uint32_t shard, uint64_t samples);
  // The steps that a Train task covers, for a worker with an equal share.
  StepSpan Steps(uint64_t from_round, uint64_t round) const;
  // The test samples at these positions, in the batches that any worker would have.
  internal::Batches TestBatches(uint64_t begin, uint64_t end) const;

 private:
  explicit ScriptData(Plan plan) : plan_(std::move(plan)) {}
  const v1::JobSpec& job() const { return plan_.job(); }
  absl::Status CheckFit() const;
  void Select(uint32_t format);

  Plan plan_;
  internal::Declaration declared_;
  Layout layout_;
  Layout model_;
  std::vector<uint32_t> train_;
  std::vector<uint32_t> test_;
  std::vector<uint32_t> tested_;
  uint32_t digest_ = 0;
  uint32_t min_rows_ = 0;
  v1::DataSummary summary_;
  // These last from round to round, so that an epoch is shuffled only once. A stream's key is its
  // shard and its number of samples.
  std::optional<ShardSplit> split_;
  std::map<std::pair<uint32_t, uint64_t>, SampleStream> streams_;
};

}  // namespace regatta
