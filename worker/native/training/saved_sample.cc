#include "worker/native/training/saved_sample.h"

#include <ATen/core/ivalue.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/text/withheld.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

constexpr int64_t kMaxValues = 1 << 28;
constexpr int64_t kMaxDimensions = 8;
constexpr std::array kInputKeys = {"input", "inputs", "x", "data", "image", "features"};
constexpr std::array kLabelKeys = {"label", "labels", "y", "target"};

absl::Status Unusable(std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(
      problem, ". Write it with torch.save((input, label), path), of tensors and numbers alone."));
}

// The unpickler takes a tensor's sizes and strides on trust.
bool LiesInItsStorage(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.is_cpu() || tensor.is_quantized() ||
      tensor.is_complex() || tensor.dim() > kMaxDimensions)
    return false;
  double values = 1;
  auto last = static_cast<double>(tensor.storage_offset());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) <= 0 || tensor.stride(d) < 0) return false;
    values *= static_cast<double>(tensor.size(d));
    last += static_cast<double>(tensor.size(d) - 1) * static_cast<double>(tensor.stride(d));
  }
  return tensor.storage_offset() >= 0 && values <= kMaxValues &&
         (last + 1) * static_cast<double>(tensor.element_size()) <=
             static_cast<double>(tensor.storage().nbytes());
}

absl::StatusOr<at::Tensor> TensorOf(const c10::IValue& value, std::string_view part) {
  if (value.isInt() || value.isBool())
    return at::scalar_tensor(value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool()),
                             at::kLong);
  if (value.isDouble()) return at::scalar_tensor(value.toDouble(), at::kDouble);
  if (value.isTensor() && LiesInItsStorage(value.toTensor())) return value.toTensor().detach();
  return Unusable(absl::StrCat("its ", part, " is not a dense tensor of 1 to 2^28 real values"));
}

template <typename Keys>
c10::IValue Find(const c10::impl::GenericDict& dict, const Keys& keys) {
  for (const char* key : keys) {
    if (dict.contains(key)) return dict.at(key);
  }
  return {};
}

absl::StatusOr<SavedSample> Interpret(const c10::IValue& saved) {
  std::vector<c10::IValue> parts = {saved, {}};
  if (saved.isTuple()) parts = saved.toTupleRef().elements().vec();
  if (saved.isList()) parts = saved.toListRef().vec();
  if (saved.isGenericDict())
    parts = {Find(saved.toGenericDict(), kInputKeys), Find(saved.toGenericDict(), kLabelKeys)};
  if (parts.size() != 2)
    return Unusable(absl::StrCat("it has ", Counted(parts.size(), "part"), ", not two"));
  ASSIGN_OR_RETURN(const at::Tensor input, TensorOf(parts[0], "input"));
  SavedSample sample;
  sample.type = input.scalar_type() == at::kByte ? "bytes"
                : input.is_floating_point()      ? "reals"
                                                 : "integers";
  sample.shape.assign(input.sizes().begin(), input.sizes().end());
  const at::Tensor floats = input.to(at::kFloat).contiguous();
  if (!IsFinite(floats)) return absl::InvalidArgumentError("its input holds NaN or infinity.");
  sample.values.assign(FloatsOf(floats).begin(), FloatsOf(floats).end());
  if (parts[1].isNone()) return sample;
  ASSIGN_OR_RETURN(const at::Tensor label, TensorOf(parts[1], "label"));
  const at::Tensor reals = label.to(at::kDouble).contiguous();
  sample.label.assign(reals.data_ptr<double>(), reals.data_ptr<double>() + reals.numel());
  sample.whole_label = !label.is_floating_point();
  return sample;
}

}  // namespace

absl::StatusOr<SavedSample> DecodeSample(std::string_view bytes) {
  try {
    return Interpret(torch::jit::pickle_load({bytes.begin(), bytes.end()}));
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return Unusable(absl::StrCat("it holds more than tensors, or is damaged (",
                                 FromData(Printable(text.substr(0, text.find('\n')), 150)), ")"));
  }
}

}  // namespace regatta
