#include "worker/data/synthetic.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/random.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// A centre's expected length, in units of the noise, whatever the shape.
constexpr double kCentreLength = 4;

// Whether each of `count` samples is held out. At least one is not.
std::vector<bool> ChooseHoldout(size_t count, double share, uint64_t seed) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  Random(seed, Stream::kHoldout, {}).Shuffle(order);
  order.resize(std::min<size_t>(count - 1, std::llround(share * static_cast<double>(count))));
  std::vector<bool> held(count);
  for (const uint32_t index : order) held[index] = true;
  return held;
}

}  // namespace

absl::StatusOr<Dataset> LoadSynthetic(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Synthetic& settings = spec.data().synthetic();
  Dataset data;
  data.classes = settings.classes();
  data.train.shape.assign(settings.shape().begin(), settings.shape().end());
  data.test.shape = data.train.shape;
  const size_t width = data.train.ValuesPerSample();

  std::vector<double> centres(data.classes * width);
  Random layout(spec.seed(), Stream::kSyntheticCentres, {});
  for (double& value : centres) value = layout.Normal() * kCentreLength / std::sqrt(width);

  const std::vector<bool> held =
      ChooseHoldout(settings.samples(), spec.evaluation().holdout(), spec.seed());
  Random noise(spec.seed(), Stream::kSyntheticSamples, {IsLocal(spec) ? context.slot : 0});
  for (const bool is_test : held) {
    Samples& part = is_test ? data.test : data.train;
    const uint64_t label = noise.Below(data.classes);
    part.labels.push_back(static_cast<int32_t>(label));
    for (size_t i = 0; i < width; ++i) {
      part.floats.push_back(static_cast<float>(centres[label * width + i] + noise.Normal()));
    }
  }
  return data;
}

}  // namespace regatta
