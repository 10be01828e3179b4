#include "common/privacy/masks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/privacy/wide_numbers.h"

namespace regatta {
namespace {

constexpr uint8_t kChangeStream = 0;
constexpr uint8_t kFigureStream = 1;
// A block of this size stays in the processor's cache while every mask is applied to it.
constexpr size_t kMaskBlockWords = 4096;

// Every attempt at a sum has new keys, so a digest of the keys tells it from any other attempt.
std::string NameOfAttempt(std::string_view name, const KeysBySlot& keys) {
  Sha256 digest;
  for (const auto& [slot, own] : keys) digest.Add(own.sealing()).Add(own.masking());
  return absl::StrCat(name, "/", digest.Finish());
}

absl::StatusOr<std::string> PairKey(std::string_view private_key, std::string_view public_key,
                                    std::string_view purpose, uint32_t first, uint32_t second) {
  const std::optional<std::string> secret = Agree(private_key, public_key);
  if (!secret) return absl::DataLossError("a site's public key is not valid.");
  return DeriveKey(*secret, absl::StrCat(purpose, "/", first, "/", second));
}

// What `slot` applies for its pair with `peer`.
absl::StatusOr<Mask> PairMask(std::string_view attempt, std::string_view masking_key, uint32_t slot,
                              uint32_t peer, const v1::SumKeys& peer_keys) {
  ASSIGN_OR_RETURN(std::string key,
                   PairKey(masking_key, peer_keys.masking(), absl::StrCat(attempt, "/mask"),
                           std::min(slot, peer), std::max(slot, peer)));
  return Mask{std::move(key), slot > peer};
}

absl::Status Misfit() { return absl::FailedPreconditionError("the step does not fit its sum."); }

}  // namespace

ChangeMasker::ChangeMasker(const std::vector<Mask>& masks) : block_(kMaskBlockWords) {
  for (const Mask& mask : masks)
    streams_.emplace_back(Keystream(mask.key, kChangeStream), mask.subtracted);
}

void ChangeMasker::Apply(std::span<uint32_t> words) {
  while (!words.empty()) {
    const size_t count = std::min(words.size(), block_.size());
    for (auto& [stream, subtracted] : streams_) {
      stream.Next({block_.data(), count});
      const uint32_t sign = subtracted ? -1U : 1U;
      for (size_t i = 0; i < count; ++i) words[i] += sign * block_[i];
    }
    words = words.subspan(count);
  }
}

void MaskFigures(const std::vector<Mask>& masks, std::string& figures) {
  std::vector<uint32_t> words(figures.size() / sizeof(uint32_t));
  for (const Mask& mask : masks) {
    Keystream(mask.key, kFigureStream).Next(words);
    AddWide({reinterpret_cast<const char*>(words.data()), figures.size()}, mask.subtracted,
            figures);
  }
}

SiteSecrets::SiteSecrets(std::string name, uint32_t slot, uint32_t threshold)
    : name_(std::move(name)), slot_(slot), threshold_(threshold) {}

v1::SumKeys SiteSecrets::keys() const {
  v1::SumKeys keys;
  keys.set_sealing(PublicKeyOf(sealing_key_));
  keys.set_masking(PublicKeyOf(masking_key_));
  return keys;
}

absl::Status SiteSecrets::TakeStep(int step) {
  const bool in_turn = steps_ + 1 == step;
  steps_ = in_turn ? step : -1;
  return in_turn ? absl::OkStatus() : Misfit();
}

absl::StatusOr<SecretShares> SiteSecrets::Share(const KeysBySlot& keys) {
  RETURN_IF_ERROR(TakeStep(1));
  if (keys.size() < threshold_ || keys.rbegin()->first >= 255 || !keys.contains(slot_) ||
      keys.at(slot_).masking() != PublicKeyOf(masking_key_))
    return Misfit();
  peers_ = keys;
  name_ = NameOfAttempt(name_, keys);
  std::vector<uint32_t> holders;
  holders.reserve(keys.size());
  for (const auto& [slot, unused] : keys) holders.push_back(slot);
  SecretShares shares = SplitSecret(seed_ + masking_key_, holders, threshold_);
  held_.insert(shares.extract(slot_));
  for (auto& [peer, share] : shares) {
    ASSIGN_OR_RETURN(const std::string key,
                     PairKey(sealing_key_, keys.at(peer).sealing(), name_ + "/seal", slot_, peer));
    share = Seal(key, share);
  }
  return shares;
}

absl::StatusOr<std::vector<Mask>> SiteSecrets::Send(const SecretShares& sealed) {
  RETURN_IF_ERROR(TakeStep(2));
  std::vector<Mask> masks = {{seed_}};
  for (const auto& [peer, share] : sealed) {
    if (peer == slot_ || !peers_.contains(peer) || share.size() != kSealedShareBytes)
      return Misfit();
    const v1::SumKeys& keys = peers_.at(peer);
    ASSIGN_OR_RETURN(const std::string key,
                     PairKey(sealing_key_, keys.sealing(), name_ + "/seal", peer, slot_));
    const std::optional<std::string> opened = Unseal(key, share);
    if (!opened) return Misfit();
    held_[peer] = *opened;
    ASSIGN_OR_RETURN(masks.emplace_back(), PairMask(name_, masking_key_, slot_, peer, keys));
  }
  if (held_.size() < threshold_) return Misfit();
  return masks;
}

absl::StatusOr<SecretShares> SiteSecrets::Reveal(const Slots& survivors) {
  RETURN_IF_ERROR(TakeStep(3));
  if (survivors.size() < threshold_ || !survivors.contains(slot_) ||
      !std::ranges::all_of(survivors, [this](uint32_t slot) { return held_.contains(slot); }))
    return Misfit();
  SecretShares revealed;
  for (const auto& [slot, both] : held_)
    revealed[slot] = both.substr(survivors.contains(slot) ? 0 : kKeyBytes, kKeyBytes);
  return revealed;
}

absl::StatusOr<std::vector<Mask>> RecoverMasks(const std::string& name, const KeysBySlot& keys,
                                               const Slots& survivors,
                                               const std::map<uint32_t, SecretShares>& revealed) {
  const std::string attempt = NameOfAttempt(name, keys);
  std::vector<Mask> masks;
  for (const auto& [slot, unused] : revealed.begin()->second) {
    SecretShares shares;
    for (const auto& [holder, own] : revealed) shares[holder] = own.at(slot);
    const std::string secret = JoinSecret(shares);
    if (survivors.contains(slot)) {
      masks.push_back({secret, /*subtracted=*/true});
      continue;
    }
    if (PublicKeyOf(secret) != keys.at(slot).masking())
      return absl::DataLossError("the sites' shares of a key do not fit together.");
    // This site dropped out. These are its halves of its pairs' masks, which it never sent.
    for (const uint32_t peer : survivors) {
      ASSIGN_OR_RETURN(masks.emplace_back(), PairMask(attempt, secret, slot, peer, keys.at(peer)));
    }
  }
  return masks;
}

}  // namespace regatta
