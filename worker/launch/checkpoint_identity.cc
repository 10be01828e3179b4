#include "worker/launch/checkpoint_identity.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/text.h"
#include "common/json/print_message.h"
#include "google/protobuf/util/message_differencer.h"
#include "storage/checkpoint_store.h"

namespace regatta {
namespace {

// The job without the settings that may change while it stays the same job. Manifests hold a digest
// of the result.
v1::JobSpec Essence(v1::JobSpec job) {
  job.clear_priority();
  job.clear_micro_batch_size();
  job.clear_timeouts();
  job.clear_checkpoint();
  job.clear_workers();
  job.clear_logging();
  job.clear_time_limit();
  job.mutable_evaluation()->clear_metrics();
  job.mutable_evaluation()->clear_patience();
  job.mutable_model()->clear_activation_checkpointing();
  job.mutable_evaluation()->clear_every_rounds();
  job.mutable_evaluation()->clear_max_batches();
  if (job.strategy().has_fsdp()) job.mutable_strategy()->mutable_fsdp()->clear_shard();
  if (job.data().has_hdf5() && !job.data().hdf5().channels_last())
    job.mutable_data()->mutable_hdf5()->set_channels_last(false);
  return job;
}

// Sets the job's length to zero, but keeps its unit (steps, epochs or rounds).
v1::JobSpec WithoutLength(v1::JobSpec job) {
  const auto zero = [](auto& settings) {
    if (settings.has_steps()) settings.set_steps(0);
    if (settings.has_epochs()) settings.set_epochs(0);
  };
  v1::Strategy& strategy = *job.mutable_strategy();
  if (strategy.has_single()) zero(*strategy.mutable_single());
  if (strategy.has_ddp()) zero(*strategy.mutable_ddp());
  if (strategy.has_fsdp()) zero(*strategy.mutable_fsdp());
  if (strategy.has_local_sgd()) strategy.mutable_local_sgd()->set_rounds(0);
  if (strategy.has_diloco()) strategy.mutable_diloco()->set_rounds(0);
  return job;
}

uint64_t LengthInEpochs(const v1::Strategy& strategy) {
  return std::max({strategy.single().epochs(), strategy.ddp().epochs(), strategy.fsdp().epochs()});
}

uint64_t LengthInSteps(const v1::Strategy& strategy) {
  return std::max({strategy.single().steps(), strategy.ddp().steps(), strategy.fsdp().steps()});
}

uint64_t JoinedBatchOf(const v1::JobSpec& job) {
  return uint64_t{job.batch_size()} * job.workers().count();
}

std::string ScriptDifference(const LaunchRecord& stored, const std::string& digest) {
  if (digest.empty() || digest == stored.script_digest()) return "";
  return "the script or its arguments have changed; REGATTA_ACCEPT_EDITS=1 goes on all the same";
}

bool HoldsCheckpointOf(const Path& folder, const internal::LaunchOrder& order) {
  for (const LaunchRecord& stored : ReadLaunchRecords(folder)) {
    if (Exists(RoundFile(folder, RoundOf(stored), CheckpointStore::kExtension)))
      return OrderDifference(stored, order).empty() &&
             DescribeOvershoot(stored, order.job()).empty();
  }
  return false;
}

}  // namespace

Claimant ClaimantOf(const internal::LaunchOrder& order) {
  const std::string settings =
      PrintMessage(Essence(order.job()), JsonStyle::kSettings) + order.script_digest();
  return {absl::StrCat(kLaunchKeyPrefix, Sha256Hex(settings).substr(0, 16)),
          order.job(),
          {order.inputs().begin(), order.inputs().end()},
          order.overwrite(),
          [order](const Path& folder) { return HoldsCheckpointOf(folder, order); }};
}

std::string JobDifference(const v1::JobSpec& stored, const v1::JobSpec& own, bool overwrite) {
  const auto settings = [&](const v1::JobSpec& job) {
    return overwrite ? Essence(job) : WithoutLength(Essence(job));
  };
  const bool joins_batches = Plan(own).steps_together() && !own.data().partition().has_local();
  v1::JobSpec comparable = settings(own);
  if (joins_batches && !overwrite) comparable.set_batch_size(stored.batch_size());
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(settings(stored), comparable);
  }
  if (!report.empty()) return Printable(report.substr(0, report.find('\n')), 200);
  if (stored.batch_size() == own.batch_size() || JoinedBatchOf(stored) == JoinedBatchOf(own))
    return "";
  return absl::StrCat("batch_size may change only if the joined batch does not, but that was ",
                      JoinedBatchOf(stored), " and is now ", JoinedBatchOf(own));
}

std::string OrderDifference(const LaunchRecord& stored, const internal::LaunchOrder& own) {
  const std::string setting = JobDifference(stored.job(), own.job(), own.overwrite());
  return !setting.empty() || own.accept_edits() ? setting
                                                : ScriptDifference(stored, own.script_digest());
}

std::string LaunchDifference(const LaunchRecord& stored, const LaunchRecord& own, bool overwrite) {
  if (std::string setting = JobDifference(stored.job(), own.job(), overwrite); !setting.empty())
    return setting;
  if (std::string script = ScriptDifference(stored, own.script_digest()); !script.empty())
    return script;
  const auto essence = [&](v1::DataSummary data) {
    // The first release stored no fingerprint.
    if (stored.data().fingerprint() == 0) data.clear_fingerprint();
    // The weights' digest already covers the architecture and the base commit, and the notes are
    // only for people.
    data.clear_architecture();
    data.clear_base_commit();
    data.clear_notes();
    return data.SerializeAsString();
  };
  if (essence(stored.data()) != essence(own.data())) return "its data differs";
  return stored.init_crc() == own.init_crc() ? "" : "its model.init_from differs";
}

std::string DescribeOvershoot(const LaunchRecord& stored, const v1::JobSpec& own) {
  const v1::MeshProgress& trained = stored.tracker().progress();
  if (const uint64_t epochs = LengthInEpochs(own.strategy()); epochs > 0) {
    // A job is never past the end that it was trained towards.
    if (epochs >= LengthInEpochs(stored.job().strategy()) ||
        trained.samples() <= epochs * stored.data().train_samples())
      return "";
    return absl::StrCat(Counted(trained.samples(), "sample"), ", and this job has only ",
                        epochs * stored.data().train_samples(), " in ", Counted(epochs, "epoch"));
  }
  const uint64_t steps = LengthInSteps(own.strategy());
  const uint64_t length = steps > 0 ? steps : Plan(own).rounds;
  if (trained.round() <= length) return "";
  return absl::StrCat(Counted(trained.round(), steps > 0 ? "step" : "round"),
                      ", and this job has only ", length);
}

}  // namespace regatta
