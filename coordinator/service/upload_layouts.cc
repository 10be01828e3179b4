#include "coordinator/service/upload_layouts.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/script_files.h"
#include "common/results/attachments.h"

namespace regatta {
namespace {

absl::Status TakeInnerState(Layout& layout) {
  const auto inner = [](const TensorInfo& t) { return t.role == v1::TENSOR_ROLE_INNER_STATE; };
  for (const TensorInfo& tensor : layout) {
    if (inner(tensor) && tensor.dtype != DType::kU8)
      return absl::InvalidArgumentError(Quoted(tensor.name) + " is inner state, so it must be U8.");
  }
  std::erase_if(layout, inner);
  return absl::OkStatus();
}

// Removes the tensors of this role from the end of the layout, but leaves at least one tensor.
void DropTrailing(v1::TensorRole role, Layout& layout) {
  while (layout.size() > 1 && layout.back().role == role) layout.pop_back();
}

}  // namespace

absl::Status CheckStartLayout(const Plan& plan, Layout layout) {
  const v1::JobSpec& spec = plan.job();
  for (; layout.size() > 1 && IsAttachment(spec, layout.back()); layout.pop_back())
    RETURN_IF_ERROR(CheckAttachment(layout.back()));
  if (std::ranges::any_of(layout, [&](const TensorInfo& t) { return IsAttachment(spec, t); }))
    return absl::InvalidArgumentError("attachments must follow the model's tensors.");
  if (plan.mesh) {
    // The built-in trainer orders its state as it likes.
    if (!RunsUserCode(spec)) return absl::OkStatus();
    RETURN_IF_ERROR(TakeInnerState(layout));
    DropTrailing(v1::TENSOR_ROLE_OUTER_STATE, layout);
  }
  DropTrailing(v1::TENSOR_ROLE_FROZEN, layout);
  return CheckSameLayout(Travelling(layout), layout);
}

absl::Status CheckLaterLayout(const Plan& plan, Layout expected, Layout layout) {
  if (plan.mesh && RunsUserCode(plan.job())) {
    RETURN_IF_ERROR(TakeInnerState(expected));
    RETURN_IF_ERROR(TakeInnerState(layout));
  }
  return CheckSameLayout(expected, layout);
}

absl::Status CheckOutputLayout(const Layout& layout) {
  const auto frozen = [](const TensorInfo& file) { return file.role == v1::TENSOR_ROLE_FROZEN; };
  if (!std::ranges::all_of(layout, frozen))
    return absl::InvalidArgumentError("a file for the results must have the role FROZEN.");
  return CheckFileLayout(layout, kOutputPrefix, kMaxOutputBytes);
}

absl::Status TakeShardState(Layout& layout) {
  const TensorInfo& last = layout.back();
  if (last.name != kShardStateTensor || last.role != v1::TENSOR_ROLE_SHARD_STATE ||
      last.dtype != DType::kU8)
    return absl::InvalidArgumentError(
        R"(it names a shard state, so it must end with the U8 tensor "shard/state" of the role SHARD_STATE.)");
  layout.pop_back();
  return absl::OkStatus();
}

}  // namespace regatta
