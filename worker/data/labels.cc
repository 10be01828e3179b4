#include "worker/data/labels.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/encoding.h"
#include "worker/text/withheld.h"

namespace regatta {

absl::Status AddLabel(const v1::JobSpec& spec, std::span<const double> label, bool whole,
                      Dataset& data, Samples& part) {
  const size_t targets = whole && label.size() == 1 && spec.loss() != "mse" ? 0 : label.size();
  if (label.empty() || label.size() > kMaxClasses)
    return absl::InvalidArgumentError(
        absl::StrCat("its label has ", label.size(), " values, not 1 to ", kMaxClasses, "."));
  if (data.train.size() > 0 && targets != data.targets)
    return absl::InvalidArgumentError(
        "its label has another type or size than the first sample's.");
  if (!std::ranges::all_of(label, [](double value) { return std::isfinite(value); }))
    return absl::InvalidArgumentError("its label holds NaN or infinity.");
  data.targets = targets;
  if (targets > 0) {
    const bool shares = std::ranges::min(label) >= 0 && std::ranges::max(label) <= 1;
    if (spec.loss() == "bce" && !shares)
      return absl::InvalidArgumentError("its label is not between 0 and 1, as bce needs.");
    part.targets.insert(part.targets.end(), label.begin(), label.end());
    part.labels.push_back(0);
    return absl::OkStatus();
  }
  if (label[0] < 0 || label[0] >= kMaxClasses) {
    return absl::InvalidArgumentError(
        absl::StrCat("its class is ", FromData(absl::StrCat(label[0])),
                     ". Number the classes from 0 to at most ", kMaxClasses - 1, "."));
  }
  part.labels.push_back(static_cast<int32_t>(label[0]));
  data.classes = std::max<uint32_t>({data.classes, 2, static_cast<uint32_t>(label[0]) + 1});
  return absl::OkStatus();
}

std::string DescribeShape(std::span<const uint32_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace regatta
