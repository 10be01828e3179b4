#include "common/privacy/shamir.h"

#include "common/privacy/ciphers.h"

namespace regatta {
namespace {

// It has no table and no branch, so its time says nothing of a secret.
uint8_t FieldProduct(uint8_t a, uint8_t b) {
  unsigned product = 0;
  for (int bit = 7; bit >= 0; --bit)
    product = (product << 1) ^ ((product >> 7) * 0x11BU) ^ (((b >> bit) & 1U) * a);
  return product;
}

// The inverse of `a` is `a` to the power of 254.
uint8_t FieldInverse(uint8_t a) {
  uint8_t result = 1;
  for (int i = 0; i < 7; ++i) {
    a = FieldProduct(a, a);
    result = FieldProduct(result, a);
  }
  return result;
}

// In this field, to add is to take the exclusive or.
void AddMultiple(std::string_view terms, uint8_t factor, std::string& sum) {
  for (size_t i = 0; i < sum.size(); ++i)
    sum[i] = static_cast<char>(sum[i] ^ FieldProduct(terms[i], factor));
}

}  // namespace

SecretShares SplitSecret(std::string_view secret, const std::vector<uint32_t>& holders,
                         uint32_t threshold) {
  const std::string coefficients = RandomBytes((threshold - 1) * secret.size());
  SecretShares shares;
  for (const uint32_t holder : holders) {
    std::string& share = shares[holder] = secret;
    uint8_t power = 1;
    for (size_t at = 0; at < coefficients.size(); at += secret.size()) {
      power = FieldProduct(power, holder + 1);
      AddMultiple(std::string_view(coefficients).substr(at), power, share);
    }
  }
  return shares;
}

std::string JoinSecret(const SecretShares& shares) {
  std::string secret(shares.begin()->second.size(), '\0');
  for (const auto& [holder, share] : shares) {
    // Lagrange's weight of this point, for the value at 0.
    uint8_t above = 1;
    uint8_t below = 1;
    for (const auto& [other, unused] : shares) {
      if (other == holder) continue;
      above = FieldProduct(above, other + 1);
      below = FieldProduct(below, (other + 1) ^ (holder + 1));
    }
    AddMultiple(share, FieldProduct(above, FieldInverse(below)), secret);
  }
  return secret;
}

}  // namespace regatta
