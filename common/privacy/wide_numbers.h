// Real numbers in a form that masks can hide, however large or small they are: 256 bits in two's
// complement, little-endian, of which the lower 128 are the fraction. They add modulo 2^256.
#pragma once

#include <string>
#include <string_view>

namespace regatta {

inline constexpr size_t kWideBytes = 32;
// The limit on one site's number, so that the sum over all the sites still fits.
inline constexpr long double kLargestWide = 0x1p118L;

// `value` is within kLargestWide of zero.
void AppendWide(long double value, std::string& numbers);
long double WideAt(std::string_view numbers, size_t index);

// Adds or subtracts each of `terms`, which is as long as `sums`.
void AddWide(std::string_view terms, bool subtract, std::string& sums);

}  // namespace regatta
