// Shamir's secret sharing, a byte at a time in AES's field of 256 elements. Holder i gets the value
// at i + 1 of a random polynomial whose value at 0 is the secret. So there are at most 255 holders.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace regatta {

// A secret's shares, by holder.
using SecretShares = std::map<uint32_t, std::string>;

// Any `threshold` of the shares give the secret, and fewer say nothing of it.
SecretShares SplitSecret(std::string_view secret, const std::vector<uint32_t>& holders,
                         uint32_t threshold);

// `shares` must have at least the threshold's number of shares, all of one length.
std::string JoinSecret(const SecretShares& shares);

}  // namespace regatta
