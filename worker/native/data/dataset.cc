#include "worker/native/data/dataset.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"

namespace regatta {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kPrefetchedBytes = 1024;

template <typename T>
uint32_t Digest(const std::vector<T>& values, uint32_t so_far) {
  return Crc32({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)}, so_far);
}

// Does the same operations as torchvision's ToTensor and Normalize, so the values are the same. The
// choice between target clones is made before TSan has started, and would crash under TSan.
#ifndef __SANITIZE_THREAD__
__attribute__((target_clones("avx2", "default")))
#endif
void Scale(const uint8_t* pixels, size_t count, float mean, float deviation, float* to) {
  for (size_t i = 0; i < count; ++i)
    to[i] = (static_cast<float>(pixels[i]) / 255 - mean) / deviation;
}

// A batch's samples lie far apart, so the processor cannot guess the next one.
void Prefetch(std::span<const uint8_t> pixels) {
  for (size_t i = 0; i < std::min(pixels.size(), kPrefetchedBytes); i += kCacheLine)
    __builtin_prefetch(&pixels[i]);
}

float ForChannel(const google::protobuf::RepeatedField<double>& values, size_t channel,
                 float fallback) {
  if (values.empty()) return fallback;
  return static_cast<float>(values[values.size() == 1 ? 0 : static_cast<int>(channel)]);
}

}  // namespace

void Text::Append(std::shared_ptr<const char> ids, size_t count, size_t width, uint32_t crc) {
  tokens_ += count;
  parts_.push_back({std::move(ids), tokens_, count, width, crc});
}

void Text::Read(size_t position, std::span<int64_t> out) const {
  auto part = std::ranges::upper_bound(parts_, position, {}, &Part::end);
  for (int64_t& id : out) {
    while (position == part->end) ++part;
    id = 0;
    std::memcpy(&id, part->ids.get() + (position++ + part->count - part->end) * part->width,
                part->width);
  }
}

uint32_t Text::Digest(uint32_t crc) const {
  for (const Part& part : parts_) crc = JoinCrc32(crc, part.crc, part.count * part.width);
  return crc;
}

size_t Samples::ValuesPerSample() const {
  size_t values = 1;
  for (const uint32_t extent : shape) values *= extent;
  return values;
}

absl::StatusOr<Path> DataContext::Resolve(const Path& path) const {
  if (data_dir.empty()) {
    return absl::PermissionDeniedError(
        absl::StrCat("it was started without --data-dir, so it does not open ", path.string(),
                     " or any other path. Start it with the folder that jobs may read."));
  }
  std::error_code error;
  const Path root = std::filesystem::weakly_canonical(std::filesystem::absolute(data_dir), error);
  Path full = std::filesystem::weakly_canonical(root / path, error);
  if (error) return FileError(error.value(), "read", root / path);
  // A hard link to a secret has another path, so the files themselves are compared too.
  const auto is_secret = [&](const Path& secret) {
    return LiesWithin(full, secret) || SameFile(full, secret);
  };
  if (std::ranges::any_of(secret_paths, is_secret)) {
    return absl::PermissionDeniedError(
        path.string() + " is among the worker's own credentials or state, which no job may read.");
  }
  if (allow_any_path || LiesWithin(full, root)) return full;
  return absl::PermissionDeniedError(absl::StrCat(
      path.string(), " lies outside the data folder ", root.string(),
      ". Move the data there, or start the worker with another --data-dir or --allow-any-path."));
}

absl::StatusOr<Path> DataContext::ResolveForShard(const std::string& path) const {
  return Resolve(absl::StrReplaceAll(path, {{kShardPlaceholder, absl::StrCat(slot)}}));
}

absl::StatusOr<Path> DataContext::ResolveFile(const std::string& path) const {
  ASSIGN_OR_RETURN(Path found, ResolveForShard(path));
  if (std::error_code missing; !Exists(found) || std::filesystem::is_regular_file(found, missing))
    return found;
  return absl::InvalidArgumentError(found.string() + " is not a file.");
}

v1::DataSummary Summarize(const Dataset& data) {
  v1::DataSummary summary = data.found;
  summary.mutable_shape()->Assign(data.train.shape.begin(), data.train.shape.end());
  summary.set_train_samples(data.train.size());
  summary.set_test_samples(data.test.size());
  for (const Samples* part : {&data.train, &data.test}) {
    const uint32_t with_text = part->text.Digest(summary.digest());
    summary.set_digest(
        Digest(part->targets,
               Digest(part->labels, Digest(part->floats, Digest(part->pixels, with_text)))));
  }
  return summary;
}

absl::Status FillDigests(Samples& samples, const std::function<void()>& tick) {
  for (size_t i = samples.digests.size(); i < samples.rows.size(); ++i) {
    ASSIGN_OR_RETURN(samples.digests.emplace_back(), samples.reader->Digest(samples.rows[i]));
    tick();
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> FingerprintOf(Dataset& data, uint32_t digest,
                                       const std::function<void()>& tick) {
  for (Samples* part : {&data.train, &data.test}) {
    RETURN_IF_ERROR(FillDigests(*part, tick));
    digest = Digest(std::exchange(part->digests, {}), digest);
  }
  // A CRC is linear, so two bare CRCs would reveal how their data differs.
  return Crc32(Sha256Hex(absl::StrCat(digest))) | 1;
}

void Gather(const Samples& samples, std::span<const uint32_t> indices,
            const v1::Data::Normalize& normalize, float* inputs, int64_t* labels) {
  const size_t per_sample = samples.ValuesPerSample();
  const bool per_channel = normalize.mean_size() > 1 || normalize.std_size() > 1;
  const size_t channels = per_channel ? samples.shape[0] : 1;
  const size_t plane = per_sample / channels;
  for (size_t channel = 0; channel < channels; ++channel) {
    const float mean = ForChannel(normalize.mean(), channel, 0);
    const float deviation = ForChannel(normalize.std(), channel, 1);
    for (size_t i = 0; i < indices.size(); ++i) {
      const size_t from = indices[i] * per_sample + channel * plane;
      float* to = inputs + i * per_sample + channel * plane;
      if (samples.floats.empty()) {
        if (i + 1 < indices.size())
          Prefetch({&samples.pixels[indices[i + 1] * per_sample + channel * plane], plane});
        Scale(&samples.pixels[from], plane, mean, deviation, to);
      } else {
        const float* values = &samples.floats[from];
        for (size_t j = 0; j < plane; ++j) to[j] = (values[j] - mean) / deviation;
      }
    }
  }
  for (size_t i = 0; i < indices.size(); ++i) labels[i] = samples.labels[indices[i]];
}

void GatherText(const Samples& samples, std::span<const uint32_t> indices, int64_t* inputs,
                int64_t* labels) {
  const size_t length = samples.shape[0];
  for (const uint32_t index : indices) {
    const size_t start = samples.labels[index] * length;
    samples.text.Read(start, {inputs, length});
    std::copy_n(inputs + 1, length - 1, labels);
    samples.text.Read(start + length, {labels + length - 1, 1});
    inputs += length;
    labels += length;
  }
}

}  // namespace regatta
