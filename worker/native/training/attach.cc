#include "worker/native/training/attach.h"

#include <algorithm>

#include "common/base/text.h"
#include "worker/native/pretrained/companions.h"
#include "worker/native/training/module_places.h"
#include "worker/native/training/state.h"

namespace regatta {

absl::StatusOr<Attachments> AttachmentsOf(const Workload& workload) {
  if (!workload.module.empty()) return Attachments{{kPlacesTensor, FindPlaces(workload.module)}};
  if (!workload.pretrained) return Attachments();
  absl::StatusOr<Attachments> files =
      ReadCompanions(workload.pretrained->folder(), workload.spec.model());
  if (!files.ok()) return Prefixed("model.pretrained", files.status());
  return files;
}

Bundle Attach(Bundle tensors, const Attachments& attachments) {
  Layout layout = tensors.layout;
  State files;
  for (const auto& [name, bytes] : attachments) {
    layout.push_back({name, DType::kU8, {bytes.size()}, v1::TENSOR_ROLE_FROZEN});
    files.push_back(AllocateOnHost({layout.back()})[0]);
    std::ranges::copy(bytes, BytesOf(files.back()).begin());
  }
  return {std::move(layout),
          [tensors = std::move(tensors), files](size_t i) -> absl::StatusOr<at::Tensor> {
            const size_t own = tensors.layout.size();
            return i < own ? tensors.read(i) : files[i - own].value;
          }};
}

}  // namespace regatta
