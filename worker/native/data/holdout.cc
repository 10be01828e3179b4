#include "worker/native/data/holdout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <unordered_map>

#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/subset.h"

namespace regatta {
namespace {

uint64_t Mixed(uint64_t key) { return Random(key).Next(); }

// Each training sample's key. Text goes by position. Equal samples get different keys by being
// counted, so that they too are split in the job's proportion.
std::vector<uint64_t> KeysOf(const Dataset& data) {
  const Samples& samples = data.train;
  if (samples.reader == nullptr) return KeysByPosition(samples.size());
  std::vector<uint64_t> keys(samples.size());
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
  if (test.size() > EvaluationLimit(spec)) test = Subset(test, TestedIndices(spec, test.size()));
}

}  // namespace regatta
