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

// As host.proto has indices.
std::string PackIndices(std::span<const uint32_t> indices);

// The training samples that a job uses of those declared.
uint64_t UsedSamples(const Plan& plan, const internal::Declaration& declared);
// The steps of a whole job for a script's scheduler. Under `ddp` and `fsdp` with local data they
// follow from `all_samples`, those of all the sites. Without them, it takes the sites to be alike.
uint64_t CountSteps(const Plan& plan, const internal::Declaration& declared,
                    uint64_t all_samples = 0);

// Sets the batch's step, and its place in the script's schedulers or the rate of the job's
// optimizer, after the share `batch.progress()` of a round with those steps.
void PlaceBatch(const Plan& plan, const StepSpan& steps, const StepSpan& schedule, bool has_end,
                internal::Batch& batch);
// All of it but what PlaceBatch sets.
internal::Batch DescribeBatch(const PlannedBatch& planned, SampleStream& stream);

// The model and the samples that a script has declared, as one job uses them. The samples
// themselves never reach the host.
class ScriptData {
 public:
  // FailedPrecondition if they do not suit the job, or the site's floor of `min_rows` forbids it.
  // `format` is that of the job's DataSummary.
  static absl::StatusOr<ScriptData> Accept(Plan plan, uint32_t format,
                                           internal::Declaration declared, uint32_t min_rows);

  // All the tensors, and those that are not frozen.
  const Layout& layout() const { return layout_; }
  const Layout& model() const { return model_; }
  bool own_loop() const { return declared_.own_loop(); }
  internal::Selection Selection() const;
  Attachments attachments() const;

  // Of the selected samples.
  void SetDigest(uint32_t digest, const std::string& job_id);
  uint32_t digest() const { return digest_; }
  const v1::DataSummary& summary() const { return summary_; }

  // The floor, and the order of a shard's samples. `samples` counts only where each shard has data
  // of its own.
  absl::Status CheckShard(uint64_t samples) const;
  SampleStream& StreamOf(uint32_t shard, uint64_t samples);
  // Those of a Train task, for a worker with an equal share.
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
  // They last from round to round, so that an epoch is shuffled only once. A stream is known by its
  // shard and its number of samples.
  std::optional<ShardSplit> split_;
  std::map<std::pair<uint32_t, uint64_t>, SampleStream> streams_;
};

}  // namespace regatta
