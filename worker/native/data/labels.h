// Labels that come as arrays of numbers.
#pragma once

#include <span>
#include <string>

#include "worker/native/data/class_book.h"
#include "worker/native/data/dataset.h"

namespace regatta {

// Gathers a data set's labels. One whole number is a class, unless the loss is "mse", and so is a
// one-hot list under "cross_entropy". Anything else is a list of targets.
class ArrayLabels {
 public:
  ArrayLabels(const v1::JobSpec& spec, const DataContext& context, v1::DataSummary& found)
      : loss_(spec.loss()), source_(SourceName(spec)), book_(spec, context), found_(found) {}

  // Adds `row` to `part` with its label, unless the label is missing. `whole` says that the label
  // is stored as integers. InvalidArgument if the label is of another kind than the earlier ones.
  absl::Status Add(uint32_t row, std::span<const double> label, bool whole, Samples& part);
  // Call this after the last label of the "training" or "test" data. InvalidArgument if `part` is
  // empty.
  absl::Status EndPart(std::string_view name, const Samples& part);
  void Finish() const;

 private:
  absl::Status AddTargets(std::span<const double> label, bool whole, Samples& part);
  // Nothing if the sample is to be left out.
  absl::StatusOr<std::optional<int32_t>> ClassOf(double label);

  std::string loss_;
  std::string source_;
  ClassBook book_;
  v1::DataSummary& found_;
  // The first label's size, and whether it was a class.
  std::optional<std::pair<size_t, bool>> kind_;
  size_t unlabelled_ = 0;
};

// Returns a text such as "[3, 32, 32]".
std::string DescribeShape(std::span<const uint32_t> shape);

}  // namespace regatta
