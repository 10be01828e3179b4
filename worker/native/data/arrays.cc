#include "worker/native/data/arrays.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/job/readings.h"
#include "worker/native/data/labels.h"

namespace regatta {
namespace {

// Bytes that reach this value are taken for an image's pixels, and not for codes or counts.
constexpr float kBrightEnough = 64;
// Inputs travel as float32, which holds every integer up to here.
constexpr float kLargestExactInteger = 1 << 24;
constexpr uint32_t kMostChannels = 4;

// How a stored array is turned into a model's input.
struct ArrayForm {
  float divisor = 1;
  bool channels_last = false;
  // [height, width] becomes [1, height, width].
  bool adds_channel = false;
  // Whether a TorchScript module takes the values as integers, so that none may be rounded.
  bool exact = false;
};

class FormedReader final : public SampleReader {
 public:
  FormedReader(std::shared_ptr<const SampleReader> stored, ArrayForm form, size_t channels)
      : stored_(std::move(stored)), form_(form), channels_(channels) {}

  absl::Status Read(uint32_t row, std::optional<uint64_t> seed,
                    std::span<float> out) const override {
    std::vector<float> stored(out.size());
    RETURN_IF_ERROR(stored_->Read(row, seed, stored));
    const auto too_large = [](float value) { return std::abs(value) >= kLargestExactInteger; };
    if (form_.exact && std::ranges::any_of(stored, too_large)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "sample ", row,
          " holds an integer of 2^24 or more. Number the ids from 0, or store real numbers."));
    }
    const size_t plane = out.size() / channels_;
    for (size_t channel = 0; channel < channels_; ++channel) {
      for (size_t i = 0; i < plane; ++i)
        out[channel * plane + i] = stored[i * channels_ + channel] / form_.divisor;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<uint32_t> Digest(uint32_t row) const override { return stored_->Digest(row); }

 private:
  std::shared_ptr<const SampleReader> stored_;
  ArrayForm form_;
  // The number of channels if they are stored last, and otherwise 1.
  size_t channels_;
};

absl::Status ApplyForm(ArrayForm form, Samples& samples) {
  std::vector<uint32_t>& shape = samples.shape;
  if (form.channels_last && shape.size() != 3) {
    return absl::InvalidArgumentError(absl::StrCat("the samples have the shape ",
                                                   DescribeShape(shape),
                                                   ", and channels_last needs three dimensions."));
  }
  if (form.channels_last) std::ranges::rotate(shape, shape.end() - 1);
  samples.reader =
      std::make_shared<FormedReader>(samples.reader, form, form.channels_last ? shape[0] : 1);
  if (shape.empty() || (shape.size() == 2 && form.adds_channel)) shape.insert(shape.begin(), 1);
  return absl::OkStatus();
}

// The job's `divide_by`, or zero if it gives none.
double DeclaredDivisor(const v1::Data& settings) {
  return std::max(settings.hdf5().divide_by(), settings.sample_folder().divide_by());
}

absl::StatusOr<double> InferDivisor(const v1::JobSpec& spec, const DataContext& context,
                                    const Dataset& data) {
  if (data.found.input_type() != "bytes" || data.train.shape.size() < 2) return 1;
  float largest = 0;
  std::vector<float> values(data.train.ValuesPerSample());
  for (const uint32_t row : data.train.rows) {
    RETURN_IF_ERROR(data.train.reader->Read(row, std::nullopt, values));
    largest = std::max(largest, std::ranges::max(values));
    if (largest >= kBrightEnough) return 255;
    context.tick();
  }
  if (largest <= 1) return 1;
  return absl::InvalidArgumentError(absl::StrCat(
      "the inputs are bytes that all lie below ", kBrightEnough, ". ",
      OfferReadings(SourceName(spec), {{"if they are dark images", "divide_by", 255},
                                       {"if they are codes or counts", "divide_by", 1}})));
}

absl::Status CheckChannels(const v1::JobSpec& spec, const std::vector<uint32_t>& shape) {
  if (shape.size() != 3 || shape[0] <= kMostChannels || shape[2] > kMostChannels ||
      spec.data().hdf5().has_channels_last())
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the samples have the shape ", DescribeShape(shape),
      ", and the model takes the channels first. ",
      spec.data().has_hdf5()
          ? OfferReadings("data.hdf5",
                          {{"if they are [channels, height, width]", "channels_last", false},
                           {"if they are [height, width, channels]", "channels_last", true}})
          : "Save each input with permute(2, 0, 1)."));
}

// Checks that inputs of `type` match the training data's, as bytes and other numbers are seldom on
// one scale.
absl::Status CheckType(const v1::Data& settings, const v1::DataSummary& trained,
                       const std::string& type, const Samples& samples) {
  const bool image = type == "bytes" && samples.shape.size() >= 2;
  const bool scaled = DivisorOf(trained) != 1;
  const bool whole = trained.input_type() == "bytes" || trained.input_type() == "integers";
  if (DeclaredDivisor(settings) > 0 || image == scaled || (image && whole)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "its inputs are ", type, ", but the training data's are ",
      scaled ? "bytes, which are divided by 255" : "not, and are taken as they are",
      ". Store them alike, or if they are on one scale give the job's source a divide_by."));
}

}  // namespace

absl::Status SettleArrays(const v1::JobSpec& spec, const DataContext& context,
                          const std::string& test_type, Dataset& data) {
  const bool images = spec.model().has_cnn() || spec.model().has_resnet50();
  double divisor =
      context.format0 != nullptr ? DivisorOf(*context.format0) : DeclaredDivisor(spec.data());
  if (divisor == 0) {
    ASSIGN_OR_RETURN(divisor, InferDivisor(spec, context, data));
  }
  data.found.set_divide_by(divisor);
  data.found.set_pixels(divisor == 255);
  if (context.format0 == nullptr && images) RETURN_IF_ERROR(CheckChannels(spec, data.train.shape));
  const ArrayForm form{.divisor = static_cast<float>(divisor),
                       .channels_last = spec.data().hdf5().channels_last(),
                       .adds_channel = images || data.found.pixels(),
                       .exact = spec.model().has_torchscript() && divisor == 1 &&
                                data.found.input_type() == "integers" &&
                                context.format0 == nullptr};
  RETURN_IF_ERROR(ApplyForm(form, data.train));
  if (data.test.reader == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(
      Prefixed("the test data", CheckType(spec.data(), data.found, test_type, data.test)));
  if (test_type == "reals" && divisor == 1) data.found.set_input_type(test_type);
  return ApplyForm(form, data.test);
}

absl::Status PrepareArrays(const v1::Data& settings, const v1::DataSummary& trained,
                           const std::string& type, Samples& samples) {
  RETURN_IF_ERROR(CheckType(settings, trained, type, samples));
  return ApplyForm({.divisor = static_cast<float>(DivisorOf(trained)),
                    .channels_last = settings.hdf5().channels_last(),
                    .adds_channel = trained.shape_size() == 3},
                   samples);
}

}  // namespace regatta
