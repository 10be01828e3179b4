// What follows from a resolved job, and must be worked out the same way by every program.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "regatta/v1/hub.pb.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

struct Plan;

// In a data path, stands for the number of a local shard.
inline constexpr std::string_view kShardPlaceholder = "{shard}";

// A TorchScript file, as it travels among tensors.
inline constexpr std::string_view kModuleTensor = "torchscript/module";

// What the names of a script's files begin with among tensors: those that come with the job, and
// those that it writes for the results.
inline constexpr std::string_view kScriptFilePrefix = "files/";
inline constexpr std::string_view kOutputPrefix = "out/";
// The tensor that holds a script's shard state, in an update.
inline constexpr std::string_view kShardStateTensor = "shard/state";

// Test samples are evaluated this many at a time, however they are split between workers, so the
// result does not depend on the split.
inline constexpr uint64_t kEvaluationBatch = 128;

// The kind of a log entry that holds a line of a trainer's output.
inline constexpr std::string_view kOutputKind = "output";

inline bool SameTask(const v1::TaskRef& a, const v1::TaskRef& b) {
  return a.number() == b.number() && a.generation() == b.generation() &&
         a.generation_id() == b.generation_id() && a.job_id() == b.job_id();
}

// "worker-1 joined: slot 1, on CPU", or "paused: a user paused it (by ada)".
std::string DescribeEntry(const v1::LogEntry& entry);

// Checks the `text` by which a user has named this job. InvalidArgument if it is only a part of the
// job's name, since the user may then have meant another job that is gone. Such a partial name is
// good enough only for looking at a job.
absl::Status CheckNamesWhole(std::string_view text, const v1::JobStatus& job);

// "queued".
std::string StateName(v1::JobState state);

inline bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

inline bool IsLocal(const v1::JobSpec& job) { return job.data().partition().has_local(); }
inline bool IsBalanced(const v1::JobSpec& job) { return job.data().partition().has_balanced(); }

// Whether sites send only sums under masks.
inline bool IsMasked(const v1::JobSpec& job) { return job.privacy().has_secure_aggregation(); }
// Whether privacy covers the data's statistics and evaluations too. Pooled data is public.
inline bool HidesData(const v1::JobSpec& job) { return job.has_privacy() && IsLocal(job); }

inline bool IsLanguageModel(const v1::JobSpec& job) {
  return job.model().has_gpt2() || job.model().has_llama();
}
// These two are for a language model. They are zero for a pretrained one, until its checkpoint has
// been read.
inline uint32_t VocabularyOf(const v1::JobSpec& job) {
  return std::max(job.model().gpt2().vocab_size(), job.model().llama().vocab_size());
}
inline uint32_t PositionsOf(const v1::JobSpec& job) {
  return std::max(job.model().gpt2().n_positions(), job.model().llama().max_position_embeddings());
}
inline uint32_t LabelsPerSample(const v1::JobSpec& job) {
  return std::max(1U, job.data().sequence_length());
}
// Whether it is trained by a script that comes with Regatta.
inline bool IsRecipe(const v1::JobSpec& job) {
  return job.model().has_flower() || job.model().has_huggingface();
}
inline bool IsScript(const v1::JobSpec& job) { return job.model().has_script() || IsRecipe(job); }
// Whether the job says how to step, in its `optimizer` and `precision`.
inline bool HasOptimizer(const v1::JobSpec& job) {
  return !IsScript(job) || job.model().has_huggingface();
}
// Whether only low-rank adapters are trained.
inline bool HasAdapters(const v1::JobSpec& job) {
  return job.model().has_lora() || job.model().huggingface().has_lora();
}
// Whether it starts from a model of transformers.
inline bool IsFineTune(const v1::JobSpec& job) {
  return job.model().has_pretrained() || job.model().has_huggingface();
}
// Whether the capability is one that a worker has by --allow-scripts.
inline bool IsScriptCapability(std::string_view name) {
  return name == "model:script" || name == "model:flower" || name == "model:huggingface";
}
// Whether the model, its loss and its data are those of the user's own Python code.
inline bool RunsUserCode(const v1::JobSpec& job) {
  return IsScript(job) || job.model().has_external();
}
inline bool BalancesClasses(const v1::JobSpec& job) {
  return job.class_weights().string_value() == "balanced";
}
// Whether `model.init_from` names a job of the coordinator's, and not a file.
inline constexpr std::string_view kJobPrefix = "job:";
inline bool StartsFromJob(const v1::JobSpec& job) {
  return job.model().init_from().starts_with(kJobPrefix);
}
// How many workers the job takes. They are fewer than its shards if each trains several.
inline uint32_t SeatsOf(const v1::JobSpec& job) {
  return job.workers().has_processes() ? job.workers().processes() : job.workers().count();
}
// The file that is found beside the job file, and uploaded with the job. Empty if none.
inline const std::string& UploadOf(const v1::JobSpec& job) {
  return job.model().has_torchscript() ? job.model().torchscript().path() : job.model().init_from();
}
// Whether samples are read from the disk as they are needed.
inline bool IsStreamed(const v1::JobSpec& job) {
  const v1::Data& data = job.data();
  return data.has_csv() || data.has_hdf5() || data.has_image_folder() || data.has_sample_folder();
}
// Whether clients need validation samples.
bool Validates(const v1::JobSpec& job);

inline auto OrderOf(const v1::Version& version) {
  return std::pair(version.generation(), version.commits());
}

inline uint64_t SizeOf(const v1::SampleRange& range) { return range.end() - range.begin(); }

inline uint64_t DivideRoundingUp(uint64_t value, uint64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// How much one shard trains per unit of the job's `round` counter. One of the two is zero.
struct RoundWork {
  uint64_t epochs = 0;
  uint64_t steps = 0;
};

// How far a job has got, in epochs of `epoch_size` samples.
struct JobCounters {
  uint64_t epoch_size = 0;
  uint64_t round = 0;
  uint64_t samples = 0;
  // Whether samples that were dealt to a lost worker have yet to be trained.
  bool owes = false;
};

// How many test samples are evaluated at most (at each site, for local data).
uint64_t EvaluationLimit(const v1::JobSpec& job);

// The files and folders that the job names for its workers to read, as it spells them.
std::vector<std::string> DataPathsOf(const v1::JobSpec& job);

// What the lighthouse's views show of a job's `quorum_key`.
std::string KeyDigest(std::string_view quorum_key);

// The name of the field that is set in the message's one `oneof`: "cnn" for a job's model.
std::string_view KindOf(const google::protobuf::Message& choice);

// What a worker must advertise to get this job, such as "model:cnn".
std::vector<std::string> RequiredCapabilities(const Plan& plan);

// Every capability that this build knows.
std::vector<std::string> KnownCapabilities();

}  // namespace regatta
