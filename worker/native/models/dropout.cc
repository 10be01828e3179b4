#include "worker/native/models/dropout.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>

#include <mutex>

namespace regatta {
namespace {

// MurmurHash3's finaliser: every bit of the result depends on every bit of `x`.
inline uint32_t Scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

}  // namespace

uint64_t NextMaskSeed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

__attribute__((target_clones("avx2", "default"))) void ApplyMask(uint64_t seed, double probability,
                                                                 std::span<float> values) {
  const auto bar = static_cast<uint32_t>(probability * 0x1p32);
  const auto kept = static_cast<float>(1 / (1 - probability));
  // Two rounds, each with its own key, so that no mask is a shifted copy of another.
  const auto first = static_cast<uint32_t>(seed);
  const auto second = static_cast<uint32_t>(seed >> 32);
  for (uint32_t position = first; float& value : values) {
    value *= Scramble(Scramble(position++) ^ second) < bar ? 0 : kept;
  }
}

at::Tensor Dropout(const at::Tensor& input, double probability, bool training) {
  if (!training || probability == 0) return input;
  if (!input.is_cpu()) return at::dropout(input, probability, training);
  const at::Tensor mask = at::ones(input.sizes());
  ApplyMask(NextMaskSeed(), probability,
            {mask.data_ptr<float>(), static_cast<size_t>(mask.numel())});
  return input.mul(mask.to(input.scalar_type()));
}

}  // namespace regatta
