#include "engine/order/test_split.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "common/job/traits.h"
#include "engine/order/samples.h"

namespace regatta {

std::vector<uint64_t> KeysByPosition(size_t count) {
  std::vector<uint64_t> keys(count);
  for (size_t i = 0; i < count; ++i) keys[i] = kGoldenStep * (i + 1);
  return keys;
}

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

std::vector<uint32_t> TestedIndices(const v1::JobSpec& spec, size_t count) {
  std::vector<uint32_t> order = FirstIndices(count);
  if (count <= EvaluationLimit(spec)) return order;
  Random(spec.seed(), Stream::kHoldout, {1}).Shuffle(order);
  order.resize(EvaluationLimit(spec));
  std::ranges::sort(order);
  return order;
}

}  // namespace regatta
