#include "engine/site/site_changes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/privacy_budget.h"
#include "common/privacy/changes.h"
#include "common/privacy/ciphers.h"

namespace regatta {
namespace {

void AppendDifferences(DType dtype, std::string_view before, std::string_view after,
                       std::vector<float>& changes) {
  constexpr size_t kBlock = 1024;
  std::array<double, kBlock> old{};
  std::array<double, kBlock> fresh{};
  const size_t size = ElementSize(dtype);
  for (size_t at = 0; at < after.size(); at += kBlock * size) {
    const size_t count = std::min(kBlock, (after.size() - at) / size);
    if (IsFloating(dtype)) {
      Widen(dtype, before.substr(at, count * size), {old.data(), count});
      Widen(dtype, after.substr(at, count * size), {fresh.data(), count});
    } else {
      for (size_t i = 0; i < count; ++i) {
        const uint64_t wrapped = static_cast<uint64_t>(IntegerAt(dtype, after.substr(at), i)) -
                                 static_cast<uint64_t>(IntegerAt(dtype, before.substr(at), i));
        fresh[i] = static_cast<double>(static_cast<int64_t>(wrapped));
      }
    }
    const size_t start = changes.size();
    changes.resize(start + count);
    for (size_t i = 0; i < count; ++i) changes[start + i] = static_cast<float>(fresh[i] - old[i]);
  }
}

// The coordinator cannot make these checks, as it never sees the values.
absl::Status CheckChanges(const v1::JobSpec& job, const TensorInfo& tensor,
                          std::span<const float> changes) {
  const bool clipped = job.privacy().has_differential();
  const double range = clipped ? std::numeric_limits<float>::max() : RangeOf(job, tensor.dtype);
  if (std::ranges::all_of(changes, [&](float change) { return std::abs(change) <= range; }))
    return absl::OkStatus();
  if (!std::ranges::all_of(changes, [](float change) { return std::isfinite(change); })) {
    return absl::InvalidArgumentError(absl::StrCat(
        "tensor ", Quoted(tensor.name), " is NaN or infinite. A lower learning rate may help."));
  }
  return absl::InvalidArgumentError(
      absl::StrCat("tensor ", Quoted(tensor.name), " changed by more than ", range, " in a round. ",
                   IsFloating(tensor.dtype)
                       ? "Raise privacy.secure_aggregation.range, or lower the learning rate."
                       : "Secure aggregation cannot sum such integers."));
}

}  // namespace

absl::StatusOr<SiteChanges> SiteChanges::Measure(const v1::JobSpec& job, const Layout& model,
                                                 const std::vector<std::string_view>& global,
                                                 const ChunkSource& trained) {
  SiteChanges changes;
  changes.model_ = model;
  std::vector<float>& values = changes.values_;
  const uint64_t count = LayoutOfChanges(job, model)[0].Elements();
  if (trained == nullptr) {
    values.resize(count);
    return changes;
  }
  values.reserve(count);
  v1::TensorChunk chunk;
  absl::Status sound;
  const absl::Status read = SendTensors(model, trained, chunk, [&] {
    const TensorInfo& tensor = model[chunk.tensor()];
    const std::string_view before =
        global[chunk.tensor()].substr(chunk.offset(), chunk.data().size());
    if (IsCovered(job, tensor)) {
      const size_t start = values.size();
      AppendDifferences(tensor.dtype, before, chunk.data(), values);
      sound = CheckChanges(job, tensor, std::span(values).subspan(start));
    } else if (IsFloating(tensor.dtype) && before != chunk.data()) {
      changes.withheld_ = tensor.name;
    }
    return sound.ok();
  });
  RETURN_IF_ERROR(sound);
  RETURN_IF_ERROR(read);
  return changes;
}

std::vector<uint32_t> SiteChanges::Quantize(const v1::JobSpec& job, double share) const {
  std::vector<uint32_t> words(values_.size());
  if (!job.privacy().has_differential()) {
    for (size_t next = 0; const TensorInfo& tensor : model_) {
      const double factor = share * StepsPerUnit(job, tensor.dtype);
      for (const size_t end = next + tensor.Elements(); next < end; ++next) {
        const double steps = values_[next] * factor;
        words[next] = static_cast<int32_t>(steps + std::copysign(0.5, steps));
      }
    }
    return words;
  }
  double squares = 0;
  for (const double value : values_) squares += value * value;
  const double steps_per_unit = share * StepsPerUnit(job, DType::kF32);
  // The factor 1 - 1e-6 allows for rounding in the norm. Each value is rounded towards zero, so the
  // integers themselves stay within the bound.
  const double bound = job.privacy().differential().clip_norm() * (1 - 1e-6);
  const double factor = steps_per_unit * bound / std::max(bound, std::sqrt(squares));
  for (size_t i = 0; i < words.size(); ++i) words[i] = static_cast<int32_t>(values_[i] * factor);
  if (!job.privacy().has_secure_aggregation()) return words;
  Noise noise(NoiseDeviation(job) * steps_per_unit);
  for (uint32_t& word : words) word += std::llround(noise.Next());
  return words;
}

}  // namespace regatta
