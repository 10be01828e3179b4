#include "coordinator/aggregation/merge.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/numeric/outer_optimizer.h"
#include "coordinator/aggregation/aggregators.h"

namespace regatta {
namespace {

// A block of one update stays in the processor's cache, and of all updates within 32 MiB.
constexpr size_t kBlockValues = 1 << 14;
constexpr size_t kMaxValuesHeld = 1 << 22;

bool IsStepped(const TensorInfo& tensor) {
  return tensor.role == v1::TENSOR_ROLE_PARAMETER && IsFloating(tensor.dtype);
}

std::string StateName(const std::string& state, const TensorInfo& tensor) {
  return absl::StrCat("outer/", state, "/", tensor.name);
}

class Merger {
 public:
  Merger(const v1::Strategy::FedAvg& settings, uint64_t step, TensorReader& global,
         std::vector<UpdateFile>& updates)
      : settings_(settings),
        step_(step),
        global_(global),
        updates_(updates),
        model_(Travelling(global.layout())),
        state_names_(OuterStateNames(settings.outer_optimizer())),
        block_(std::min(kBlockValues, kMaxValuesHeld / std::max<size_t>(updates.size(), 1))),
        bytes_(block_ * sizeof(double)),
        merged_bytes_(bytes_.size()),
        own_(block_),
        base_(block_),
        merged_(block_),
        states_(state_names_.size(), std::vector<double>(block_)) {}

  absl::StatusOr<uint32_t> Run(const Path& out) {
    if (updates_.empty()) return Copy(out);
    std::vector<double> weights;
    weights.reserve(updates_.size());
    for (const UpdateFile& update : updates_) {
      weights.push_back(settings_.weighting() == "uniform" ? 1
                                                           : static_cast<double>(update.samples));
    }
    ASSIGN_OR_RETURN(aggregator_, MakeAggregator(settings_.aggregator(), std::move(weights),
                                                 [this] { return Distances(); }));
    // The model's tensors come first, so one index serves every file.
    Layout layout = model_;
    std::vector<size_t> first_state;
    for (const TensorInfo& tensor : model_) {
      first_state.push_back(layout.size());
      if (!IsStepped(tensor)) continue;
      for (const std::string& state : state_names_) {
        const DType dtype = tensor.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
        layout.push_back(
            {StateName(state, tensor), dtype, tensor.shape, v1::TENSOR_ROLE_OUTER_STATE});
      }
    }
    ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(out, layout));
    for (size_t tensor = 0; tensor < model_.size(); ++tensor) {
      RETURN_IF_ERROR(EachBlock(model_[tensor], [&](size_t count) {
        return IsFloating(model_[tensor].dtype)
                   ? MergeFloats(tensor, first_state[tensor], count, layout, writer)
                   : MergeIntegers(tensor, count, writer);
      }));
    }
    return writer.Finish();
  }

 private:
  template <typename Action>
  absl::Status EachBlock(const TensorInfo& tensor, Action action) const {
    for (uint64_t done = 0; done < tensor.Elements(); done += block_) {
      RETURN_IF_ERROR(action(std::min<uint64_t>(block_, tensor.Elements() - done)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string_view> ReadBytes(TensorReader& reader, size_t tensor, size_t count) {
    const std::span<char> bytes(bytes_.data(), count * ElementSize(reader.layout()[tensor].dtype));
    RETURN_IF_ERROR(reader.Read(tensor, bytes).status());
    return std::string_view(bytes.data(), bytes.size());
  }

  absl::Status ReadValues(TensorReader& reader, size_t tensor, std::span<double> values) {
    ASSIGN_OR_RETURN(const std::string_view bytes, ReadBytes(reader, tensor, values.size()));
    Widen(reader.layout()[tensor].dtype, bytes, values);
    return absl::OkStatus();
  }

  absl::Status WriteValues(const Layout& layout, size_t tensor, std::span<const double> values,
                           TensorWriter& writer) {
    const TensorInfo& info = layout[tensor];
    Narrow(info.dtype, values, merged_bytes_);
    const std::string_view bytes(merged_bytes_.data(), values.size() * ElementSize(info.dtype));
    if (!AllFinite(info.dtype, bytes)) {
      return absl::InvalidArgumentError(
          absl::StrCat("tensor ", Quoted(info.name),
                       " overflowed in the outer step. Lower the outer optimizer's lr."));
    }
    return writer.Append(tensor, bytes);
  }

  absl::Status MergeFloats(size_t tensor, size_t first_state, size_t count, const Layout& layout,
                           TensorWriter& writer) {
    const std::span<double> own(own_.data(), count);
    const std::span<double> base(base_.data(), count);
    const std::span<double> merged(merged_.data(), count);
    const bool stepped = settings_.has_outer_optimizer() && IsStepped(model_[tensor]);
    if (stepped || settings_.aggregator().has_norm_clip()) {
      RETURN_IF_ERROR(ReadValues(global_, tensor, base));
    }
    const auto read = [&](size_t i) -> absl::StatusOr<std::span<const double>> {
      RETURN_IF_ERROR(ReadValues(updates_[i].reader, tensor, own));
      return own;
    };
    RETURN_IF_ERROR(aggregator_->Combine({updates_.size(), read, base}, merged));
    if (stepped) {
      // Before the first step the global model has no state, and the state is zero.
      const bool stored = global_.layout().size() > model_.size();
      std::vector<std::span<double>> states;
      for (size_t i = 0; i < states_.size(); ++i) {
        std::ranges::fill(states.emplace_back(states_[i].data(), count), 0);
        if (stored) RETURN_IF_ERROR(ReadValues(global_, first_state + i, states[i]));
      }
      OuterStep(settings_.outer_optimizer(), step_, base, merged, states);
      for (size_t i = 0; i < states.size(); ++i) {
        RETURN_IF_ERROR(WriteValues(layout, first_state + i, states[i], writer));
      }
    }
    return WriteValues(layout, tensor, merged, writer);
  }

  absl::Status MergeIntegers(size_t tensor, size_t count, TensorWriter& writer) {
    std::string_view bytes;
    for (size_t i = 0; i < updates_.size(); ++i) {
      ASSIGN_OR_RETURN(bytes, ReadBytes(updates_[i].reader, tensor, count));
      if (i == 0) std::ranges::copy(bytes, merged_bytes_.begin());
      KeepLarger(model_[tensor].dtype, bytes, merged_bytes_);
    }
    return writer.Append(tensor, {merged_bytes_.data(), bytes.size()});
  }

  absl::StatusOr<std::vector<double>> Distances() {
    std::vector<double> sums(updates_.size());
    for (size_t tensor = 0; tensor < model_.size(); ++tensor) {
      if (!IsStepped(model_[tensor])) continue;
      RETURN_IF_ERROR(EachBlock(model_[tensor], [&](size_t count) -> absl::Status {
        RETURN_IF_ERROR(ReadValues(global_, tensor, {base_.data(), count}));
        for (size_t i = 0; i < updates_.size(); ++i) {
          RETURN_IF_ERROR(ReadValues(updates_[i].reader, tensor, {own_.data(), count}));
          for (size_t j = 0; j < count; ++j) sums[i] += (own_[j] - base_[j]) * (own_[j] - base_[j]);
        }
        return absl::OkStatus();
      }));
    }
    for (double& sum : sums) sum = std::sqrt(sum);
    return sums;
  }

  absl::StatusOr<uint32_t> Copy(const Path& out) {
    ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(out, global_.layout()));
    for (size_t tensor = 0; tensor < global_.layout().size(); ++tensor) {
      RETURN_IF_ERROR(EachBlock(global_.layout()[tensor], [&](size_t count) -> absl::Status {
        ASSIGN_OR_RETURN(const std::string_view bytes, ReadBytes(global_, tensor, count));
        return writer.Append(tensor, bytes);
      }));
    }
    return writer.Finish();
  }

  const v1::Strategy::FedAvg& settings_;
  uint64_t step_;
  TensorReader& global_;
  std::vector<UpdateFile>& updates_;
  Layout model_;
  std::vector<std::string> state_names_;
  size_t block_;
  std::unique_ptr<Aggregator> aggregator_;
  // One block each.
  std::vector<char> bytes_;
  std::vector<char> merged_bytes_;
  std::vector<double> own_;
  std::vector<double> base_;
  std::vector<double> merged_;
  std::vector<std::vector<double>> states_;
};

}  // namespace

absl::StatusOr<uint32_t> MergeUpdates(const v1::JobSpec& spec, uint64_t outer_step,
                                      TensorReader& global, std::vector<UpdateFile>& updates,
                                      const Path& out) {
  // For `single` the settings are empty, and the mean of one update is that update.
  return Merger(spec.strategy().fedavg(), outer_step, global, updates).Run(out);
}

}  // namespace regatta
