// Element types, and arithmetic on raw little-endian elements without a tensor library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace regatta {

enum class DType { kF64, kF32, kF16, kBF16, kI64, kI32, kI16, kI8, kU8, kBool };

// Names are safetensors': "F32".
std::optional<DType> ParseDType(std::string_view name);
std::string_view DTypeName(DType dtype);
size_t ElementSize(DType dtype);
bool IsFloating(DType dtype);

// True for every integer type.
bool AllFinite(DType dtype, std::string_view bytes);

// For floating types. Narrowing rounds to the nearest value, ties to even.
void Widen(DType dtype, std::string_view bytes, std::span<double> out);
void Narrow(DType dtype, std::span<const double> values, std::span<char> out);

// For integer types.
int64_t IntegerAt(DType dtype, std::string_view bytes, size_t index);
// For integer types: raises each element of `largest` to the one in `bytes`.
void KeepLarger(DType dtype, std::string_view bytes, std::span<char> largest);

// The CRC-32 of `bytes`, continuing from `crc`.
uint32_t Crc32(std::string_view bytes, uint32_t crc = 0);
// The CRC-32 of two pieces joined, from the CRC-32 of each.
uint32_t JoinCrc32(uint32_t first, uint32_t second, size_t second_size);

}  // namespace regatta
