#include "coordinator/storage/round_model.h"

#include "common/base/status_macros.h"
#include "common/job/plan.h"
#include "common/results/attachments.h"
#include "common/tensor/splice.h"
#include "coordinator/aggregation/merge.h"

namespace regatta {
namespace {

// Separates a job's starting weights from the attachments that came with them.
absl::Status SplitStart(const Commit& commit, const RoundPaths& paths) {
  const Path upload = *commit.updates[0].upload;
  const auto part = [&](bool attached) -> absl::StatusOr<Splice> {
    ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(upload));
    Splice tensors;
    tensors.Add(std::move(file), [&](const TensorInfo& tensor) {
      return IsAttachment(commit.spec, tensor) == attached;
    });
    return tensors;
  };
  ASSIGN_OR_RETURN(Splice attachments, part(true));
  if (attachments.layout().empty()) return Rename(upload, paths.model);
  RETURN_IF_ERROR(attachments.Write(paths.attachments));
  ASSIGN_OR_RETURN(Splice model, part(false));
  return model.Write(paths.model);
}

absl::StatusOr<Mixed> MixRound(const Commit& commit, TensorReader& base, const Path& out) {
  std::vector<ClientUpdate> clients;
  for (const Update& update : commit.updates) {
    ASSIGN_OR_RETURN(TensorReader reader, TensorReader::OpenStored(*update.upload));
    clients.push_back({update.shard, std::move(reader), update.shard_samples});
  }
  return MixClients(commit.spec, commit.progress.round(), base, clients, commit.scores, out);
}

absl::StatusOr<Mixed> MergeRound(const Commit& commit, TensorReader& base, const Path& out) {
  std::vector<UpdateFile> updates;
  for (const Update& update : commit.updates) {
    ASSIGN_OR_RETURN(TensorReader reader, TensorReader::OpenStored(*update.upload));
    updates.push_back(
        {std::move(reader), update.samples, update.weight_per_sample, update.state_of});
  }
  ASSIGN_OR_RETURN(const uint32_t digest, MergeUpdates(commit.spec, commit.progress.outer_steps(),
                                                       base, updates, out, commit.opening));
  return Mixed{digest, {}};
}

}  // namespace

absl::StatusOr<Mixed> WriteRoundModel(const Commit& commit, const RoundPaths& paths) {
  const Plan plan(commit.spec);
  if (!commit.base || plan.mesh) {
    RETURN_IF_ERROR(commit.base ? Rename(*commit.updates[0].upload, paths.model)
                                : SplitStart(commit, paths));
    ASSIGN_OR_RETURN(const TensorReader model, TensorReader::OpenStored(paths.model));
    return Mixed{model.digest(), {}};
  }
  ASSIGN_OR_RETURN(TensorReader base, TensorReader::OpenStored(paths.base, commit.base->digest()));
  return plan.personalized() ? MixRound(commit, base, paths.model)
                             : MergeRound(commit, base, paths.model);
}

}  // namespace regatta
