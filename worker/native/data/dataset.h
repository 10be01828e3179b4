#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/v1/encoding.pb.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// A run of token ids, which may lie in several files.
class Text {
 public:
  // Appends little-endian ids of `width` bytes each, which are in memory or mapped from a file.
  void Append(std::shared_ptr<const char> ids, size_t count, size_t width, uint32_t crc);
  // Reads the ids from `position` on.
  void Read(size_t position, std::span<int64_t> out) const;

  size_t tokens() const { return tokens_; }
  // Continues `crc` over all the ids.
  uint32_t Digest(uint32_t crc) const;

 private:
  struct Part {
    std::shared_ptr<const char> ids;
    // The position after its last id.
    size_t end;
    size_t count;
    size_t width;
    uint32_t crc;
  };
  std::vector<Part> parts_;
  size_t tokens_ = 0;
};

// Samples that stay on the disk until they are needed. Thread-safe.
class SampleReader {
 public:
  virtual ~SampleReader() = default;
  // With a `seed` the sample is for training, and may be varied. An error names the file.
  virtual absl::Status Read(uint32_t row, std::optional<uint64_t> seed,
                            std::span<float> out) const = 0;
  // A hash of the sample's inputs as they are stored, wherever in the data it stands.
  virtual absl::StatusOr<uint32_t> Digest(uint32_t row) const = 0;
  // Returns a reader of a table's rows under this encoding. A table cannot be read without one.
  virtual absl::StatusOr<std::shared_ptr<const SampleReader>> Encoded(
      const v1::Table& /*table*/) const {
    return absl::InternalError("these samples are no table.");
  }
};

// PyTorch's losses ignore a target of this value.
inline constexpr int32_t kIgnoredLabel = -100;

// Labelled samples: one of `pixels`, `floats`, `text` and `reader` holds them.
struct Samples {
  // The shape of one sample. The first dimension is its channels, or for text its tokens.
  std::vector<uint32_t> shape;
  std::vector<uint8_t> pixels = {};
  std::vector<float> floats = {};
  Text text = {};
  // Each sample's class. For text it is the sample's place instead: with L tokens in a sample,
  // place p is the tokens from p * L on, and each token's label is the one after it.
  std::vector<int32_t> labels = {};
  // Where labels are real numbers: each sample's values in turn. Its entry in `labels` is then 0.
  std::vector<double> targets = {};
  std::shared_ptr<const SampleReader> reader = {};
  // Each sample's number in `reader`.
  std::vector<uint32_t> rows = {};
  // Each sample's SampleReader::Digest. These are kept only while the data is being loaded.
  std::vector<uint32_t> digests = {};

  size_t size() const { return labels.size(); }
  size_t ValuesPerSample() const;
};

struct Dataset {
  Samples train;
  Samples test;
  // Empty unless the data has a validation split.
  Samples validation = {};
  // What the source has found, as in DataSummary. A class's number is its place in `class_names`.
  // Summarize adds the sizes and the digests.
  v1::DataSummary found = {};
};

// What a file of torch.save holds.
struct SavedSample {
  std::vector<uint32_t> shape;
  std::vector<float> values;
  // Takes the same values as DataSummary's `input_type`.
  std::string type;
  // Empty if the sample has no label.
  std::vector<double> label;
  bool whole_label = false;
};

// What a worker allows and offers a job's data source.
struct DataContext {
  // Empty if a job may name no path.
  Path data_dir;
  bool allow_any_path = false;
  Path cache_dir;
  std::string mirror;
  // The worker's slot, which is its shard for local data.
  uint32_t slot = 0;
  // For a pretrained model: the folder with its tokenizer's files.
  Path pretrained = {};
  // Is called often during long work, which would otherwise look like a stall.
  std::function<void()> tick = [] {};
  // Decodes a file of torch.save. That needs LibTorch, so only a trainer sets this.
  absl::StatusOr<SavedSample> (*decode_sample)(std::string_view bytes) = nullptr;

  // These three are as in TrainerConfig.
  std::vector<Path> secret_paths = {};
  uint32_t min_rows = 0;
  bool public_models_only = false;
  // Up to this many of a table's rows may be left out because they cannot be read. Otherwise a job
  // with `privacy` would learn, by failing, whether one row has a value that the job does not list.
  uint32_t spared_rows = 0;
  // Null, or the description of a stored job that reads its data by the rules of format 0.
  const v1::DataSummary* format0 = nullptr;

  // Resolves `path` from the data folder, following symbolic links. PermissionDenied if it leads to
  // a secret, or if it leads outside the folder and `allow_any_path` is not set.
  absl::StatusOr<Path> Resolve(const Path& path) const;
  // Like Resolve, for a job's data path, in which "{shard}" stands for the slot.
  absl::StatusOr<Path> ResolveForShard(const std::string& path) const;
  // Like ResolveForShard, for a path that must be a file, since opening a pipe would wait for ever.
  absl::StatusOr<Path> ResolveFile(const std::string& path) const;
};

// The summary includes the data's digest, which for local data must not leave the worker.
v1::DataSummary Summarize(const Dataset& data);
// Fills in the `digests` of samples that have a reader, unless they are there.
absl::Status FillDigests(Samples& samples, const std::function<void()>& tick);
// DataSummary's `fingerprint`, computed from the summary's `digest` and the digests of the samples.
absl::StatusOr<uint32_t> FingerprintOf(Dataset& data, uint32_t digest,
                                       const std::function<void()>& tick);

// Writes the chosen samples as a model's input, scaled and normalised, and their classes. They
// must be in memory.
void Gather(const Samples& samples, std::span<const uint32_t> indices,
            const v1::Data::Normalize& normalize, float* inputs, int64_t* labels);
// Like Gather, for text, with a label for each token.
void GatherText(const Samples& samples, std::span<const uint32_t> indices, int64_t* inputs,
                int64_t* labels);

}  // namespace regatta
