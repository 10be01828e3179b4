// The masks of secure aggregation, after Bonawitz and others (2017).
//
// Each site adds to its values a mask from a seed of its own. Each pair of sites also has a mask,
// which the lower slot adds and the higher subtracts, so those cancel in the sum. Every site gives
// the others shares of its seed and of its masking key. Once the values are in, the sites reveal
// shares of the seeds of the survivors, and of the masking keys of those that dropped out. That
// gives the masks that are left in the sum, and never both secrets of one site.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/privacy/ciphers.h"
#include "common/privacy/shamir.h"
#include "regatta/v1/privacy.pb.h"

namespace regatta {

// Sites, by their slots.
using Slots = std::set<uint32_t>;
using KeysBySlot = std::map<uint32_t, v1::SumKeys>;

inline constexpr size_t kSealedShareBytes = 2 * kKeyBytes + 16;

struct Mask {
  std::string key;
  bool subtracted = false;
};

// Applies masks to a model's changes, modulo 2^32, one stretch after the other.
class ChangeMasker {
 public:
  explicit ChangeMasker(const std::vector<Mask>& masks);
  void Apply(std::span<uint32_t> words);

 private:
  std::vector<std::pair<Keystream, bool>> streams_;
  std::vector<uint32_t> block_;
};

// Applies masks to all of a sum's figures, which are wide numbers (wide_numbers.h).
void MaskFigures(const std::vector<Mask>& masks, std::string& figures);

// One site's part in one masked sum. The steps Share, Send and Reveal come in this order, each at
// most once. An error means that the step does not fit the sum, and ends the site's part.
class SiteSecrets {
 public:
  // `name` is the sum's name, including its job's id.
  SiteSecrets(std::string name, uint32_t slot, uint32_t threshold);

  v1::SumKeys keys() const;
  // Gives the shares of this site's secrets, sealed for the other sites.
  absl::StatusOr<SecretShares> Share(const KeysBySlot& keys);
  // Takes the shares that the other sites have sealed for this one, and gives this site's masks.
  absl::StatusOr<std::vector<Mask>> Send(const SecretShares& sealed);
  // Gives one share for each site that was still in the sum at Send: of a survivor's seed, or else
  // of the site's masking key.
  absl::StatusOr<SecretShares> Reveal(const Slots& survivors);

 private:
  absl::Status TakeStep(int step);

  std::string name_;
  uint32_t slot_;
  uint32_t threshold_;
  int steps_ = 0;
  std::string sealing_key_ = RandomBytes(kKeyBytes);
  std::string masking_key_ = RandomBytes(kKeyBytes);
  std::string seed_ = RandomBytes(kKeyBytes);
  KeysBySlot peers_;
  // For each site: this site's share of its seed, followed by the share of its masking key.
  SecretShares held_;
};

// The masks that cancel those in the sum of the survivors' values. `revealed` has the answers to
// Reveal of at least the threshold's number of sites, and all must have shares for the same sites.
// DataLoss if the shares do not fit together.
absl::StatusOr<std::vector<Mask>> RecoverMasks(const std::string& name, const KeysBySlot& keys,
                                               const Slots& survivors,
                                               const std::map<uint32_t, SecretShares>& revealed);

}  // namespace regatta
