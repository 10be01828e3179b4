#include "worker/native/data/labels.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/job/encoding.h"
#include "worker/native/text/withheld.h"

namespace regatta {

absl::Status ArrayLabels::AddTargets(std::span<const double> label, bool whole, Samples& part) {
  if (!book_.plain()) {
    return absl::InvalidArgumentError(
        "its label is no class, so the job can have neither classes nor label_map.");
  }
  if (loss_ == "bce" && (std::ranges::min(label) < 0 || std::ranges::max(label) > 1))
    return absl::InvalidArgumentError("its label is not between 0 and 1, as bce needs.");
  found_.set_whole_targets(whole && (found_.targets() == 0 || found_.whole_targets()));
  found_.set_targets(label.size());
  part.targets.insert(part.targets.end(), label.begin(), label.end());
  part.labels.push_back(0);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<int32_t>> ArrayLabels::ClassOf(double label) {
  if (label != std::floor(label)) {
    return absl::InvalidArgumentError(
        R"(its label is no whole number, and so no class. Set "loss" to "mse" or "bce".)");
  }
  const std::string text = absl::StrFormat("%.0f", label + 0.0);
  // A module's own loss gets the ignored label, as in a plain PyTorch loop. Such a sample would add
  // nothing to a built-in loss, so there it is left out.
  if (label == kIgnoredLabel && !book_.Names(text))
    return loss_ == "model" ? std::optional(kIgnoredLabel) : std::nullopt;
  if (!book_.plain()) return book_.Add(text);
  if (label < 0 || label >= kMaxClasses) {
    const std::string shown = FromData(text);
    return absl::InvalidArgumentError(absl::StrCat(
        "its class is ", shown, ", and the model's outputs are numbered from 0 to at most ",
        kMaxClasses - 1, ". ",
        OfferReadings(source_, {{"if it is a class", "label_map", {{shown, shown}}},
                                {"to leave such samples out", "label_map", {{shown, ""}}}})));
  }
  found_.set_classes(std::max<uint32_t>(found_.classes(), static_cast<uint32_t>(label) + 1));
  return static_cast<int32_t>(label);
}

absl::Status ArrayLabels::Add(uint32_t row, std::span<const double> label, bool whole,
                              Samples& part) {
  if (label.empty() || label.size() > kMaxClasses)
    return absl::InvalidArgumentError(
        absl::StrCat("its label has ", label.size(), " values, not 1 to ", kMaxClasses, "."));
  if (!std::ranges::all_of(label, [](double value) { return std::isfinite(value); }))
    return absl::InvalidArgumentError("its label holds NaN or infinity.");
  const bool is_class = loss_ == "cross_entropy" ||
                        (label.size() == 1 && loss_ != "mse" && (whole || !book_.plain()));
  const std::pair kind(label.size(), is_class);
  if (std::exchange(kind_, kind).value_or(kind) != kind)
    return absl::InvalidArgumentError(
        "its label has another type or size than the first sample's.");
  if (!is_class) {
    part.rows.push_back(row);
    return AddTargets(label, whole, part);
  }
  double stored = label[0];
  if (label.size() > 1) {
    stored = static_cast<double>(std::ranges::max_element(label) - label.begin());
    if (std::ranges::count(label, 1) != 1 ||
        std::ranges::count(label, 0) != std::ssize(label) - 1) {
      return absl::InvalidArgumentError(
          R"(its label is a list that is not one-hot, and cross_entropy takes one class. Set "loss" to "bce" or "mse".)");
    }
    found_.set_classes(label.size());
  }
  ASSIGN_OR_RETURN(const std::optional<int32_t> number, ClassOf(stored));
  if (number) {
    part.rows.push_back(row);
    part.labels.push_back(*number);
  }
  unlabelled_ += number ? 0 : 1;
  return absl::OkStatus();
}

absl::Status ArrayLabels::EndPart(std::string_view name, const Samples& part) {
  NoteUnlabelled(std::exchange(unlabelled_, 0), name, found_);
  if (part.size() > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the ", name, " data has no sample with a label."));
}

void ArrayLabels::Finish() const {
  if (!book_.plain()) return book_.Finish(found_);
  if (found_.targets() == 0) found_.set_classes(std::max(found_.classes(), 2U));
}

std::string DescribeShape(std::span<const uint32_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace regatta
