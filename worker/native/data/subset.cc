#include "worker/native/data/subset.h"

namespace regatta {

Samples Subset(const Samples& samples, std::span<const uint32_t> indices) {
  Samples subset{.shape = samples.shape, .text = samples.text, .reader = samples.reader};
  const auto copy = [&](const auto& from, auto& to) {
    if (from.empty()) return;
    const size_t size = from.size() / samples.size();
    to.reserve(indices.size() * size);
    for (const size_t index : indices)
      to.insert(to.end(), from.begin() + index * size, from.begin() + (index + 1) * size);
  };
  copy(samples.labels, subset.labels);
  copy(samples.pixels, subset.pixels);
  copy(samples.floats, subset.floats);
  copy(samples.targets, subset.targets);
  copy(samples.rows, subset.rows);
  copy(samples.digests, subset.digests);
  return subset;
}

}  // namespace regatta
