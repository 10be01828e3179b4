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
  // Those that are to take this stage's step. From kReveal on, they are the survivors.
  const Slots& sites() const { return sites_; }
  v1::SumStep StepFor(uint32_t slot) const;
  // InvalidArgument if the answer does not fit that step.
  absl::Status Check(uint32_t slot, const v1::SumAnswer& answer) const;
  // Goes on to the next stage. There are at least the threshold's number of answers.
  absl::Status Advance(const Answers& answers);

  // The figures that some site lacks. They are not summed, as they could be a single site's.
  const std::vector<std::string>& unshared() const { return unshared_; }
  // Once it is open: the sum of the figures, and what cancels the masks in that of the changes.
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
  // The answers to Share.
  Answers sharers_;
  std::string packed_;
  Summands total_;
  std::vector<Mask> masks_;
};

}  // namespace regatta
