#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/privacy/masks.h"
#include "common/privacy/summands.h"

namespace regatta {

// The coordinator's side of one attempt at one masked sum. It passes the sites' keys and shares
// on, and at the end has their total. It does no I/O.
class MaskedSum {
 public:
  using Answers = std::map<uint32_t, v1::SumAnswer>;
  enum class Stage { kShare, kSend, kReveal, kOpen };

  // `name` is as for SiteSecrets. `offers` have the sites' keys, and `weights` are as in SumStep.
  MaskedSum(std::string name, const Answers& offers, std::vector<double> weights);

  // InvalidArgument unless the answer has keys, and figures within the limits.
  static absl::Status CheckOffer(const v1::SumAnswer& answer);

  Stage stage() const { return stage_; }
  // The sites that are to take this stage's step. From kReveal on, they are the survivors: the
  // sites whose masked values arrived.
  const Slots& sites() const { return sites_; }
  v1::SumStep StepFor(uint32_t slot) const;
  // InvalidArgument if the answer does not fit that step.
  absl::Status Check(uint32_t slot, const v1::SumAnswer& answer) const;
  // Goes on to the next stage. The caller must pass at least as many answers as the threshold.
  absl::Status Advance(const Answers& answers);

  // The figures that some site lacks. They are not summed, as they could be a single site's.
  const std::vector<std::string>& unshared() const { return unshared_; }
  // Valid once the sum is open. `total` is the sum of the sites' figures, and `masks` cancel the
  // masks that are left in the sum of their changes.
  const Summands& total() const { return total_; }
  const std::vector<Mask>& masks() const { return masks_; }

 private:
  std::string name_;
  std::vector<double> weights_;
  Stage stage_ = Stage::kShare;
  Slots sites_;
  KeysBySlot keys_;
  SummandShape shape_;
  std::vector<std::string> unshared_;
  // The sites' answers to the Share step.
  Answers sharers_;
  std::string packed_;
  Summands total_;
  std::vector<Mask> masks_;
};

}  // namespace regatta
