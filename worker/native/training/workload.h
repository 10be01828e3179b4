#pragma once

#include <optional>

#include "regatta/internal/trainer.pb.h"
#include "worker/native/data/dataset.h"
#include "worker/native/models/model.h"
#include "worker/native/pretrained/weights.h"

namespace regatta {

// All that a job needs from this worker's disk.
struct Workload {
  // The job, with the model's fields that a pretrained checkpoint gives.
  v1::JobSpec spec;
  std::optional<PretrainedWeights> pretrained;
  // The bytes of a TorchScript file, which the caller fills in.
  std::string module;
  // Under `personalized`, only the client's own samples.
  Dataset data;
  // The samples whose predictions the clients compare, under `trust.predictions`.
  Samples reference;
  // This includes the digest of local data, which must not leave the worker.
  v1::DataSummary summary;

  // Whether the site has too few validation rows to send their losses.
  bool withholds_scores = false;
  // The site's floor. It scores on this many rows even if the job's batches hold fewer.
  uint64_t least_scored_rows = 0;

  // The summary as it may leave the worker.
  v1::DataSummary PublicSummary() const;
  // Gives the samples the job's encoding. The summary must have passed CheckAgreement.
  absl::Status Adopt(const v1::DataSummary& agreed);
  ModelFiles files() const { return {pretrained ? &*pretrained : nullptr, module}; }
};

// `slot` matters only if the job's shards have owners. `stored` is the description of a job that
// has one already, whose format then decides how the data is read. Errors are as for LoadDataset.
absl::StatusOr<Workload> LoadWorkload(const v1::JobSpec& spec,
                                      const internal::TrainerConfig& config, uint32_t slot,
                                      const std::function<void()>& tick,
                                      const v1::DataSummary* stored = nullptr);

}  // namespace regatta
