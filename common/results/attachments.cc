#include "common/results/attachments.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {

std::string AttachmentFor(std::string_view file) { return absl::StrCat("pretrained/", file); }

bool IsAttachment(const v1::JobSpec& job, const TensorInfo& tensor) {
  return (IsFineTune(job) && tensor.name.starts_with(AttachmentFor(""))) ||
         (job.model().has_torchscript() && tensor.name.starts_with("torchscript/"));
}

absl::Status CheckAttachment(const TensorInfo& tensor) {
  const auto carries = [&](const char* file) { return tensor.name == AttachmentFor(file); };
  if (tensor.name != kPlacesTensor && !carries(kConfigFile) && !carries(kAdapterConfigFile) &&
      std::ranges::none_of(kCompanionFiles, carries))
    return absl::InvalidArgumentError(Quoted(tensor.name) + " is not a file that results have.");
  if (tensor.dtype == DType::kU8 && tensor.Bytes() <= kMaxAttachmentBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(Quoted(tensor.name), " must be U8, and at most ",
                                                 FormatBytes(kMaxAttachmentBytes), "."));
}

const std::string* FindAttachment(const Attachments& attachments, std::string_view name) {
  const auto found = attachments.find(std::string(name));
  return found == attachments.end() ? nullptr : &found->second;
}

}  // namespace regatta
