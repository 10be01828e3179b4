#include "worker/native/data/synthetic.h"

#include <cmath>
#include <map>

#include "common/base/random.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/tokens.h"

namespace regatta {
namespace {

// A centre's expected length, in units of the noise, whatever the shape.
constexpr double kCentreLength = 4;
// How often a token is not the one that its predecessor calls for.
constexpr double kSurprise = 0.1;

Dataset MakeText(const v1::JobSpec& spec, Random noise) {
  const uint32_t vocabulary = VocabularyOf(spec);
  const auto ids = std::make_shared<std::vector<uint32_t>>(
      size_t{spec.data().synthetic().samples()} * spec.data().sequence_length() + 1);
  for (uint32_t last = 0; uint32_t& id : *ids) {
    last = id = noise.Uniform() < kSurprise
                    ? noise.Below(vocabulary)
                    : Random(spec.seed(), Stream::kSyntheticText, {last}).Below(vocabulary);
  }
  const auto* bytes = reinterpret_cast<const char*>(ids->data());
  Text text;
  text.Append({ids, bytes}, ids->size(), sizeof(uint32_t),
              Crc32({bytes, ids->size() * sizeof(uint32_t)}));
  Dataset data = AsTrainingText(spec, text);
  SplitOff(spec, ChooseBySeed(spec, data.train.size()), data);
  return data;
}

std::vector<double> CentreOf(uint64_t label, size_t width, uint64_t seed) {
  Random random(seed, Stream::kSyntheticCentres, {});
  random.SkipNormals(label * width);
  std::vector<double> centre(width);
  for (double& value : centre) value = random.Normal() * kCentreLength / std::sqrt(width);
  return centre;
}

}  // namespace

absl::StatusOr<Dataset> LoadSynthetic(const v1::JobSpec& spec, const DataContext& context) {
  Random noise(spec.seed(), Stream::kSyntheticSamples, {IsLocal(spec) ? context.slot : 0});
  if (IsLanguageModel(spec)) return MakeText(spec, noise);
  const v1::Data::Synthetic& settings = spec.data().synthetic();
  Dataset data;
  data.found.set_classes(settings.classes());
  data.found.set_holdout(spec.evaluation().holdout());
  data.train.shape.assign(settings.shape().begin(), settings.shape().end());
  data.test.shape = data.train.shape;
  const size_t width = data.train.ValuesPerSample();

  std::map<uint64_t, std::vector<double>> centres;
  for (const bool is_test : ChooseBySeed(spec, settings.samples())) {
    Samples& part = is_test ? data.test : data.train;
    const uint64_t label = noise.Below(settings.classes());
    part.labels.push_back(static_cast<int32_t>(label));
    std::vector<double>& centre = centres[label];
    if (centre.empty()) centre = CentreOf(label, width, spec.seed());
    for (const double value : centre) {
      part.floats.push_back(static_cast<float>(value + noise.Normal()));
    }
  }
  return data;
}

}  // namespace regatta
