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

// The same for all of a sum's figures, which are wide numbers.
void MaskFigures(const std::vector<Mask>& masks, std::string& figures);

// One site's part in one sum. The three steps come in this order, each at most once. An error
// means that the step does not fit, and ends its part.
class SiteSecrets {
 public:
  // `name` is that of the sum, with its job's id.
  SiteSecrets(std::string name, uint32_t slot, uint32_t threshold);

  v1::SumKeys keys() const;
  // Gives the shares that it has sealed for the others.
  absl::StatusOr<SecretShares> Share(const KeysBySlot& keys);
  // Takes those that the others have sealed for it, and gives its masks.
  absl::StatusOr<std::vector<Mask>> Send(const SecretShares& sealed);
  // Gives one share for each site of the last step.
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
  // Of each site: the share of its seed, and then that of its masking key.
  SecretShares held_;
};

// The masks that cancel those in the sum of the survivors' values. `revealed` has what at least the
// threshold's number of sites gave, each a share for the same sites. DataLoss if they do not fit.
absl::StatusOr<std::vector<Mask>> RecoverMasks(const std::string& name, const KeysBySlot& keys,
                                               const Slots& survivors,
                                               const std::map<uint32_t, SecretShares>& revealed);

}  // namespace regatta
