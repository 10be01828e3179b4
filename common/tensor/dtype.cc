#include "common/tensor/dtype.h"

#include <zlib-ng.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace regatta {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Facts {
  std::string_view name;
  size_t size;
};

// In the order of DType.
constexpr std::array<Facts, 10> kFacts = {{{"F64", 8},
                                           {"F32", 4},
                                           {"F16", 2},
                                           {"BF16", 2},
                                           {"I64", 8},
                                           {"I32", 4},
                                           {"I16", 2},
                                           {"I8", 1},
                                           {"U8", 1},
                                           {"BOOL", 1}}};

// The upper half of a float.
class BFloat16 {
 public:
  BFloat16() = default;
  explicit BFloat16(double value) {
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
    const bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    bits_ = nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_ = 0;
};

// The bytes may be unaligned.
template <typename T>
T Load(std::span<const char> bytes, size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

template <typename T>
void Store(T value, char* bytes, size_t index) {
  std::memcpy(bytes + index * sizeof(T), &value, sizeof(T));
}

template <typename Bits>
bool NoExponentIsFull(std::string_view bytes, Bits exponent) {
  Bits full = 0;
  for (size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
    full |= static_cast<Bits>((Load<Bits>(bytes, i) & exponent) == exponent);
  }
  return full == 0;
}

// Calls `action` with a value of the C++ type for `dtype`.
template <typename Action>
void WithFloating(DType dtype, Action action) {
  if (dtype == DType::kF64) action(double{});
  if (dtype == DType::kF32) action(float{});
  if (dtype == DType::kF16) action(_Float16{});
  if (dtype == DType::kBF16) action(BFloat16{});
}

template <typename Action>
void WithInteger(DType dtype, Action action) {
  if (dtype == DType::kI64) action(int64_t{});
  if (dtype == DType::kI32) action(int32_t{});
  if (dtype == DType::kI16) action(int16_t{});
  if (dtype == DType::kI8) action(int8_t{});
  if (dtype == DType::kU8 || dtype == DType::kBool) action(uint8_t{});
}

}  // namespace

std::optional<DType> ParseDType(std::string_view name) {
  const auto* found = std::ranges::find(kFacts, name, &Facts::name);
  if (found == kFacts.end()) return std::nullopt;
  return static_cast<DType>(found - kFacts.begin());
}

std::string_view DTypeName(DType dtype) { return kFacts[static_cast<size_t>(dtype)].name; }
size_t ElementSize(DType dtype) { return kFacts[static_cast<size_t>(dtype)].size; }
bool IsFloating(DType dtype) { return dtype <= DType::kBF16; }

bool AllFinite(DType dtype, std::string_view bytes) {
  switch (dtype) {
    case DType::kF64:
      return NoExponentIsFull<uint64_t>(bytes, 0x7FF0000000000000);
    case DType::kF32:
      return NoExponentIsFull<uint32_t>(bytes, 0x7F800000);
    case DType::kF16:
      return NoExponentIsFull<uint16_t>(bytes, 0x7C00);
    case DType::kBF16:
      return NoExponentIsFull<uint16_t>(bytes, 0x7F80);
    default:
      return true;
  }
}

void Widen(DType dtype, std::string_view bytes, std::span<double> out) {
  WithFloating(dtype, [bytes, out]<typename T>(T) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<double>(Load<T>(bytes, i));
  });
}

void Narrow(DType dtype, std::span<const double> values, std::span<char> out) {
  WithFloating(dtype, [values, out]<typename T>(T) {
    for (size_t i = 0; i < values.size(); ++i) Store(static_cast<T>(values[i]), out.data(), i);
  });
}

int64_t IntegerAt(DType dtype, std::string_view bytes, size_t index) {
  const size_t size = ElementSize(dtype);
  int64_t value = 0;
  std::memcpy(&value, bytes.data() + index * size, size);
  if (dtype == DType::kU8 || dtype == DType::kBool) return value;
  // This extends the sign.
  const size_t spare_bits = 8 * (sizeof(value) - size);
  return (value << spare_bits) >> spare_bits;
}

void KeepLarger(DType dtype, std::string_view bytes, std::span<char> largest) {
  WithInteger(dtype, [bytes, largest]<typename T>(T) {
    for (size_t i = 0; i < bytes.size() / sizeof(T); ++i) {
      Store(std::max(Load<T>(bytes, i), Load<T>(largest, i)), largest.data(), i);
    }
  });
}

uint32_t Crc32(std::string_view bytes, uint32_t crc) {
  if (bytes.empty()) return crc;  // A null pointer would restart the sum.
  return zng_crc32_z(crc, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
}

uint32_t JoinCrc32(uint32_t first, uint32_t second, size_t second_size) {
  return zng_crc32_combine(first, second, static_cast<z_off64_t>(second_size));
}

}  // namespace regatta
