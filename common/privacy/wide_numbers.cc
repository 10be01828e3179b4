#include "common/privacy/wide_numbers.h"

#include <cmath>
#include <cstdint>
#include <ranges>

namespace regatta {
namespace {

constexpr int kFractionBits = 128;

std::string Negated(std::string_view number) {
  std::string result(kWideBytes, '\0');
  AddWide(number, /*subtract=*/true, result);
  return result;
}

}  // namespace

void AppendWide(long double value, std::string& numbers) {
  std::string number;
  for (long double rest = std::round(std::ldexp(std::abs(value), kFractionBits));
       number.size() < kWideBytes; rest = std::floor(rest / 256))
    number += static_cast<char>(static_cast<int>(std::fmod(rest, 256.0L)));
  numbers += value < 0 ? Negated(number) : number;
}

long double WideAt(std::string_view numbers, size_t index) {
  const std::string_view number = numbers.substr(index * kWideBytes, kWideBytes);
  const bool negative = static_cast<int8_t>(number.back()) < 0;
  const std::string size = negative ? Negated(number) : std::string(number);
  long double value = 0;
  for (const char byte : std::views::reverse(size))
    value = 256 * value + static_cast<uint8_t>(byte);
  return std::ldexp(negative ? -value : value, -kFractionBits);
}

void AddWide(std::string_view terms, bool subtract, std::string& sums) {
  int carry = 0;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (i % kWideBytes == 0) carry = 0;
    const int term = static_cast<uint8_t>(terms[i]);
    carry += static_cast<uint8_t>(sums[i]) + (subtract ? -term : term);
    sums[i] = static_cast<char>(carry);
    carry >>= 8;
  }
}

}  // namespace regatta
