#include "worker/native/training/bundle.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/cpu_kernels/relayout.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

std::string ShapeOf(const TensorInfo& tensor) {
  return absl::StrCat("[", absl::StrJoin(tensor.shape, ", "), "]");
}

absl::Status CheckTied(const Bundle& from, size_t first, size_t second) {
  ASSIGN_OR_RETURN(const at::Tensor one, from.read(first));
  ASSIGN_OR_RETURN(const at::Tensor other, from.read(second));
  if (one.equal(other)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("its tensors ", Quoted(from.layout[first].name),
                                                    " and ", Quoted(from.layout[second].name),
                                                    " differ, but the model ties them."));
}

// Finds the tensor of `from` that matches `wanted`, and takes all its names out of `given`.
absl::StatusOr<size_t> Claim(const TensorInfo& wanted, const Bundle& from,
                             std::map<std::string_view, size_t>& given) {
  std::vector<std::string> names = wanted.aliases;
  names.insert(names.begin(), wanted.name);
  std::optional<size_t> match;
  for (const std::string& name : names) {
    const auto found = given.extract(name);
    if (found.empty()) continue;
    const TensorInfo& tensor = from.layout[found.mapped()];
    if (tensor.shape != wanted.shape) {
      return absl::FailedPreconditionError(
          absl::StrCat("its tensor ", Quoted(name), " has the shape ", ShapeOf(tensor),
                       ", but the model's has ", ShapeOf(wanted), "."));
    }
    if (match) RETURN_IF_ERROR(CheckTied(from, *match, found.mapped()));
    match = found.mapped();
  }
  if (match) return *match;
  return absl::FailedPreconditionError("it lacks the tensor " + Quoted(wanted.name) + ".");
}

}  // namespace

Bundle BundleOf(State state) {
  Layout layout = LayoutOf(state);
  return {std::move(layout),
          [state = std::move(state)](size_t tensor) { return OnHost({state[tensor]})[0].value; }};
}

Bundle BundleOf(TensorReader reader) { return BundleOf(FromFile(std::move(reader))); }

Bundle BundleOf(HostTensors tensors) {
  const auto kept = std::make_shared<HostTensors>(std::move(tensors));
  return {kept->layout, [kept](size_t tensor) {
            const NamedTensor copy = AllocateOnHost({kept->layout[tensor]})[0];
            std::ranges::copy(kept->values[tensor], BytesOf(copy).begin());
            return copy.value;
          }};
}

Bundle BundleOf(TensorSource source) {
  Layout layout = source.layout;
  return {std::move(layout),
          [source = std::move(source)](size_t tensor) -> absl::StatusOr<at::Tensor> {
            ASSIGN_OR_RETURN(const HostBytes value, source.read(tensor));
            return TensorOver(source.layout[tensor], value).value;
          }};
}

TensorSource TensorsOf(Bundle bundle) {
  return {std::move(bundle.layout),
          [read = std::move(bundle.read)](size_t tensor) -> absl::StatusOr<HostBytes> {
            ASSIGN_OR_RETURN(const at::Tensor value, read(tensor));
            return HostBytes{BytesOf({"", value}), std::make_shared<at::Tensor>(value)};
          }};
}

absl::StatusOr<uint32_t> WriteState(const State& state, const Path& path) {
  const Bundle tensors = BundleOf(state);
  return WriteTensors(tensors.layout, SourceOf(tensors), path);
}

absl::StatusOr<std::vector<size_t>> MatchTensors(const Bundle& from, const Layout& into) {
  std::map<std::string_view, size_t> given;
  for (size_t i = 0; i < from.layout.size(); ++i) given[from.layout[i].name] = i;
  std::vector<size_t> matches;
  for (const TensorInfo& wanted : into) {
    ASSIGN_OR_RETURN(matches.emplace_back(), Claim(wanted, from, given));
  }
  if (given.empty()) return matches;
  return absl::FailedPreconditionError(
      absl::StrCat("its tensor ", Quoted(given.begin()->first), " is not part of the model."));
}

absl::Status LoadState(const Bundle& from, const State& into) {
  ASSIGN_OR_RETURN(const std::vector<size_t> matches, MatchTensors(from, LayoutOf(into)));
  for (size_t i = 0; i < into.size(); ++i) {
    ASSIGN_OR_RETURN(const at::Tensor value, from.read(matches[i]));
    CopyInto(into[i].value, value);
  }
  return absl::OkStatus();
}

}  // namespace regatta
