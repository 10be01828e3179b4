#include "engine/hub/compression.h"

#include <algorithm>
#include <array>

namespace regatta {
namespace {

void AddChange(DType dtype, std::string_view before, std::string_view after,
               std::span<float> change) {
  constexpr size_t kBlock = 1024;
  std::array<double, kBlock> old{};
  std::array<double, kBlock> fresh{};
  const size_t size = ElementSize(dtype);
  for (size_t at = 0; at < change.size(); at += kBlock) {
    const size_t count = std::min(kBlock, change.size() - at);
    Widen(dtype, before.substr(at * size, count * size), {old.data(), count});
    Widen(dtype, after.substr(at * size, count * size), {fresh.data(), count});
    for (size_t i = 0; i < count; ++i) change[at + i] += static_cast<float>(old[i] - fresh[i]);
  }
}

}  // namespace

size_t CompressedValues(const Layout& model) {
  size_t values = 0;
  for (const TensorInfo& tensor : model)
    values += IsFloatingParameter(tensor) ? tensor.Elements() : 0;
  return values;
}

HostTensors Compress(Codec codec, const TensorViews& global, const TensorViews& trained,
                     std::span<float> unsent) {
  HostTensors update;
  update.Shape(UpdateLayout(codec, trained.layout));
  size_t next_scales = trained.layout.size();
  for (size_t i = 0; i < trained.layout.size(); ++i) {
    const TensorInfo& tensor = trained.layout[i];
    if (!IsFloatingParameter(tensor)) {
      update.values[i] = trained.values[i];
      continue;
    }
    const std::span<float> change = unsent.first(tensor.Elements());
    unsent = unsent.subspan(change.size());
    AddChange(tensor.dtype, global.values[i], trained.values[i], change);
    std::vector<float> scales(ScaleCount(codec, change.size()));
    Encode(codec, change, update.values[i], scales);
    if (codec == Codec::kInt8) {
      update.values[next_scales++].assign(reinterpret_cast<const char*>(scales.data()),
                                          scales.size() * sizeof(float));
    }
  }
  return update;
}

}  // namespace regatta
