#include "worker/data/holdout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <unordered_map>

#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"
#include "worker/data/partition.h"

namespace regatta {
namespace {

// Multiples of the golden ratio spread evenly, so any run of them has nearly the exact share below
// a bound.
constexpr uint64_t kGoldenStep = 0x9E3779B97F4A7C15;

uint64_t Mixed(uint64_t key) { return Random(key).Next(); }

// Text goes by position. Equal samples are counted off, so that they too are split in the job's
// share.
std::vector<uint64_t> KeysOf(const Dataset& data) {
  const Samples& samples = data.train;
  std::vector<uint64_t> keys(samples.size());
  if (samples.reader == nullptr) {
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = kGoldenStep * (i + 1);
    return keys;
  }
  const size_t targets = data.found.targets();
  std::unordered_map<uint64_t, uint32_t> repeats;
  for (size_t i = 0; i < keys.size(); ++i) {
    const int32_t label = samples.labels[i];
    // A class's number depends on the other samples, and its name does not.
    const uint32_t name = data.found.class_names().empty() || label == kIgnoredLabel
                              ? label
                              : Crc32(data.found.class_names(label).key());
    uint64_t key = Mixed(uint64_t{samples.digests[i]} << 32 | name);
    for (const double target : std::span(samples.targets).subspan(i * targets, targets))
      key = Mixed(key ^ std::bit_cast<uint64_t>(target));
    keys[i] = Mixed(key) + kGoldenStep * repeats[key]++;
  }
  return keys;
}

}  // namespace

std::vector<bool> ChooseByKeys(double share, std::span<const uint64_t> keys) {
  std::vector<bool> held(keys.size());
  for (size_t i = 0; i < keys.size(); ++i)
    held[i] = static_cast<double>(keys[i] >> 11) * 0x1p-53 < share;
  const auto count = std::ranges::count(held, true);
  const auto [least, greatest] = std::ranges::minmax_element(keys);
  if (count == 0 && share * static_cast<double>(keys.size()) >= 0.5)
    held[least - keys.begin()] = true;
  if (count == std::ssize(keys) || keys.size() == 1) held[greatest - keys.begin()] = false;
  return held;
}

std::vector<bool> ChooseBySeed(const v1::JobSpec& spec, size_t count) {
  std::vector<uint32_t> order = FirstIndices(count);
  Random(spec.seed(), Stream::kHoldout, {}).Shuffle(order);
  const double share = spec.evaluation().holdout();
  order.resize(std::min<size_t>(count - 1, std::llround(share * static_cast<double>(count))));
  std::vector<bool> held(count);
  for (const uint32_t index : order) held[index] = true;
  return held;
}

void SplitOff(const v1::JobSpec& spec, const std::vector<bool>& held, Dataset& data) {
  std::array<std::vector<uint32_t>, 2> parts;
  for (uint32_t index = 0; index < held.size(); ++index)
    parts[held[index] ? 1 : 0].push_back(index);
  data.test = Subset(data.train, parts[1]);
  data.train = Subset(data.train, parts[0]);
  data.found.set_holdout(spec.evaluation().holdout());
}

absl::Status HoldOut(const v1::JobSpec& spec, const DataContext& context, Dataset& data) {
  const double share = spec.evaluation().holdout();
  if (context.format0 != nullptr || share == 0) {
    SplitOff(spec, ChooseBySeed(spec, data.train.size()), data);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(FillDigests(data.train, context.tick));
  SplitOff(spec, ChooseByKeys(share, KeysOf(data)), data);
  return absl::OkStatus();
}

void SampleTests(const v1::JobSpec& spec, Samples& test) {
  if (test.size() <= EvaluationLimit(spec)) return;
  std::vector<uint32_t> order = FirstIndices(test.size());
  Random(spec.seed(), Stream::kHoldout, {1}).Shuffle(order);
  order.resize(EvaluationLimit(spec));
  std::ranges::sort(order);
  test = Subset(test, order);
}

}  // namespace regatta
