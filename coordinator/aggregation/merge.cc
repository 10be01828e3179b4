#include "coordinator/aggregation/merge.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/plan.h"
#include "common/numeric/codec.h"
#include "common/numeric/outer_optimizer.h"
#include "common/privacy/changes.h"
#include "common/tensor/splice.h"
#include "coordinator/aggregation/aggregators.h"

namespace regatta {
namespace {

// One update's block fits in the processor's cache, and the blocks of all updates fit in 32 MiB.
constexpr size_t kBlockValues = 1 << 14;
constexpr size_t kMaxValuesHeld = 1 << 22;

size_t BlockFor(size_t updates) {
  const size_t values = std::min(kBlockValues, kMaxValuesHeld / std::max<size_t>(updates, 1));
  return std::max(values / kCodecBlock, size_t{1}) * kCodecBlock;
}

// Carries out one call of MergeUpdates, a block of values at a time.
class Merger {
 public:
  Merger(const v1::JobSpec& spec, uint64_t step, TensorReader& global,
         std::vector<UpdateFile>& updates, const Opening& opening)
      : settings_(spec.strategy().fedavg()),
        outer_(Plan(spec).outer_optimizer),
        codec_(CodecOf(spec)),
        step_(step),
        global_(global),
        updates_(updates),
        model_(Travelling(global.layout())),
        state_names_(OuterStateNames(outer_.value_or(v1::OuterOptimizer()))),
        dropped_(DroppedAtEachEnd(settings_.aggregator(), updates.size())),
        block_(BlockFor(updates.size())),
        bytes_(block_ * sizeof(double)),
        merged_bytes_(bytes_.size()),
        own_(block_),
        base_(block_),
        merged_(block_),
        states_(state_names_.size(), std::vector<double>(block_)) {
    if (!spec.has_privacy()) return;
    std::vector<TensorReader*> uploads;
    uploads.reserve(updates.size());
    for (UpdateFile& update : updates) uploads.push_back(&update.reader);
    private_ = std::make_unique<PrivateMean>(spec, std::move(uploads), opening);
    noisy_ = spec.privacy().has_differential();
  }

  absl::StatusOr<uint32_t> Run(const Path& out) {
    if (updates_.empty()) return Copy(out);
    ASSIGN_OR_RETURN(aggregator_, MakeAggregator(settings_.aggregator(), Weights(),
                                                 [this] { return Distances(); }));
    // A buffer has no part in the norm, so clipping would not bound it.
    if (settings_.aggregator().has_norm_clip()) for_buffers_ = MakeTrimmedMean(dropped_);
    // The model's tensors come first, so one index serves every file.
    Layout layout = model_;
    std::vector<size_t> first_state;
    for (const TensorInfo& tensor : model_) {
      first_state.push_back(layout.size());
      if (!IsFloatingParameter(tensor)) continue;
      for (const std::string& state : state_names_) {
        const DType dtype = tensor.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
        layout.push_back({OuterTensorName(state, tensor.name), dtype, tensor.shape,
                          v1::TENSOR_ROLE_OUTER_STATE});
      }
    }
    const size_t first_copied = layout.size();
    const std::vector<Copied> copied = TensorsToCopy();
    for (const Copied& tensor : copied) {
      layout.push_back(tensor.reader->layout()[tensor.index]);
      layout.back().name = tensor.name;
    }
    ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(out, layout));
    for (size_t tensor = 0; tensor < model_.size(); ++tensor) {
      RETURN_IF_ERROR(EachBlock(model_[tensor], [&](size_t count) {
        if (IsFloating(model_[tensor].dtype))
          return MergeFloats(tensor, first_state[tensor], count, layout, writer);
        return private_ ? ShiftIntegers(tensor, count, writer)
                        : MergeIntegers(tensor, count, writer);
      }));
    }
    for (size_t place = first_copied; const Copied& tensor : copied)
      RETURN_IF_ERROR(CopyTensor(*tensor.reader, tensor.index, writer, place++));
    return writer.Finish();
  }

 private:
  // A tensor that goes into the next model as it is, under `name`.
  struct Copied {
    std::string name;
    TensorReader* reader;
    size_t index;
  };

  std::vector<double> Weights() const {
    const bool weighed =
        std::ranges::any_of(updates_, [](const UpdateFile& u) { return u.weight_per_sample > 0; });
    std::vector<double> weights;
    weights.reserve(updates_.size());
    for (const UpdateFile& update : updates_) {
      const double weight =
          static_cast<double>(update.samples) * (weighed ? update.weight_per_sample : 1);
      weights.push_back(settings_.weighting() == "uniform" ? 1 : weight);
    }
    return weights;
  }

  // The frozen tensors, and then the shards' states in the order of their names.
  std::vector<Copied> TensorsToCopy() {
    std::vector<Copied> copied;
    std::map<std::string, Copied> states;
    for (size_t i = 0; i < global_.layout().size(); ++i) {
      const TensorInfo& tensor = global_.layout()[i];
      if (tensor.role == v1::TENSOR_ROLE_FROZEN) copied.push_back({tensor.name, &global_, i});
      if (tensor.role == v1::TENSOR_ROLE_SHARD_STATE)
        states[tensor.name] = {tensor.name, &global_, i};
    }
    for (UpdateFile& update : updates_) {
      if (!update.state_of) continue;
      const std::string name = ShardStateName(*update.state_of);
      const Layout& own = update.reader.layout();
      states.erase(name);
      if (own.back().role == v1::TENSOR_ROLE_SHARD_STATE)
        states[name] = {name, &update.reader, own.size() - 1};
    }
    for (const auto& [name, state] : states) copied.push_back(state);
    return copied;
  }

  template <typename Action>
  absl::Status EachBlock(const TensorInfo& tensor, Action action) const {
    for (uint64_t done = 0; done < tensor.Elements(); done += block_) {
      RETURN_IF_ERROR(action(std::min<uint64_t>(block_, tensor.Elements() - done)));
    }
    return absl::OkStatus();
  }

  // Whether the updates are too few to drop any, unless the global model counts as another.
  bool GlobalVotes() const { return updates_.size() <= 2 * dropped_; }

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

  // Update i's next values. `base` holds the global model's, if the job has compression.
  absl::Status ReadUpdate(size_t i, size_t tensor, std::span<const double> base,
                          std::span<double> values) {
    TensorReader& reader = updates_[i].reader;
    if (codec_ == Codec::kNone || !IsFloatingParameter(model_[tensor])) {
      return ReadValues(reader, tensor, values);
    }
    scales_.resize(ScaleCount(codec_, values.size()));
    if (const std::optional<size_t> stored = reader.Find(ScalesName(model_[tensor].name))) {
      ASSIGN_OR_RETURN(const std::string_view bytes, ReadBytes(reader, *stored, scales_.size()));
      std::ranges::copy(bytes, reinterpret_cast<char*>(scales_.data()));
    }
    ASSIGN_OR_RETURN(const std::string_view codes, ReadBytes(reader, tensor, values.size()));
    change_.assign(values.size(), 0);
    AddDecoded(codec_, codes, scales_, change_);
    for (size_t j = 0; j < values.size(); ++j) values[j] = base[j] - change_[j];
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
    const v1::OuterOptimizer* outer =
        outer_ && IsFloatingParameter(model_[tensor]) ? &*outer_ : nullptr;
    if (outer != nullptr || codec_ != Codec::kNone || settings_.aggregator().has_norm_clip() ||
        GlobalVotes() || private_) {
      RETURN_IF_ERROR(ReadValues(global_, tensor, base));
    }
    const auto read = [&](size_t i) -> absl::StatusOr<std::span<const double>> {
      RETURN_IF_ERROR(ReadUpdate(i, tensor, base, own));
      return own;
    };
    Aggregator& rule =
        for_buffers_ && !IsFloatingParameter(model_[tensor]) ? *for_buffers_ : *aggregator_;
    RETURN_IF_ERROR(private_ ? ShiftFloats(model_[tensor], base, merged)
                             : rule.Combine({updates_.size(), read, base}, merged));
    if (outer != nullptr) {
      // Before the first step the global model has no state, and the state is zero.
      const bool stored = first_state < global_.layout().size() &&
                          global_.layout()[first_state].role == v1::TENSOR_ROLE_OUTER_STATE;
      std::vector<std::span<double>> states;
      for (size_t i = 0; i < states_.size(); ++i) {
        std::ranges::fill(states.emplace_back(states_[i].data(), count), 0);
        if (stored) RETURN_IF_ERROR(ReadValues(global_, first_state + i, states[i]));
      }
      OuterStep(*outer, step_, base, merged, states);
      for (size_t i = 0; i < states.size(); ++i) {
        RETURN_IF_ERROR(WriteValues(layout, first_state + i, states[i], writer));
      }
    }
    return WriteValues(layout, tensor, merged, writer);
  }

  // These two add a private round's mean change to the global model.
  absl::Status ShiftFloats(const TensorInfo& tensor, std::span<const double> base,
                           std::span<double> merged) {
    RETURN_IF_ERROR(private_->Next(tensor, merged));
    // Noise may take a variance down to a tenth, and never below zero.
    const bool floored = noisy_ && IsVariance(tensor);
    for (size_t i = 0; i < merged.size(); ++i) {
      merged[i] += base[i];
      if (floored) merged[i] = std::max(merged[i], base[i] / 10);
    }
    return absl::OkStatus();
  }

  absl::Status ShiftIntegers(size_t tensor, size_t count, TensorWriter& writer) {
    const DType dtype = model_[tensor].dtype;
    const size_t size = ElementSize(dtype);
    RETURN_IF_ERROR(private_->Next(model_[tensor], {merged_.data(), count}));
    ASSIGN_OR_RETURN(const std::string_view base, ReadBytes(global_, tensor, count));
    for (size_t i = 0; i < count; ++i) {
      const uint64_t value =
          static_cast<uint64_t>(IntegerAt(dtype, base, i)) + std::llround(merged_[i]);
      std::memcpy(&merged_bytes_[i * size], &value, size);
    }
    return writer.Append(tensor, {merged_bytes_.data(), count * size});
  }

  // Each element becomes the largest of its values that is not dropped.
  absl::Status MergeIntegers(size_t tensor, size_t count, TensorWriter& writer) {
    const DType dtype = model_[tensor].dtype;
    const size_t size = ElementSize(dtype);
    const size_t voters = updates_.size() + (GlobalVotes() ? 1 : 0);
    std::vector<int64_t> table(count * voters);
    for (size_t i = 0; i < voters; ++i) {
      ASSIGN_OR_RETURN(
          const std::string_view bytes,
          ReadBytes(i < updates_.size() ? updates_[i].reader : global_, tensor, count));
      for (size_t j = 0; j < count; ++j) table[j * voters + i] = IntegerAt(dtype, bytes, j);
    }
    for (size_t j = 0; j < count; ++j) {
      const std::span<int64_t> row = std::span(table).subspan(j * voters, voters);
      const auto kept = row.end() - 1 - static_cast<ptrdiff_t>(dropped_);
      std::ranges::nth_element(row, kept);
      std::memcpy(&merged_bytes_[j * size], &*kept, size);
    }
    return writer.Append(tensor, {merged_bytes_.data(), count * size});
  }

  absl::StatusOr<std::vector<double>> Distances() {
    std::vector<double> sums(updates_.size());
    for (size_t tensor = 0; tensor < model_.size(); ++tensor) {
      if (!IsFloatingParameter(model_[tensor])) continue;
      RETURN_IF_ERROR(EachBlock(model_[tensor], [&](size_t count) -> absl::Status {
        RETURN_IF_ERROR(ReadValues(global_, tensor, {base_.data(), count}));
        for (size_t i = 0; i < updates_.size(); ++i) {
          RETURN_IF_ERROR(ReadUpdate(i, tensor, base_, {own_.data(), count}));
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
      RETURN_IF_ERROR(CopyTensor(global_, tensor, writer, tensor));
    }
    return writer.Finish();
  }

  // Empty unless the strategy is `fedavg`. Empty settings give the mean, weighted by samples.
  const v1::Strategy::FedAvg& settings_;
  const std::optional<v1::OuterOptimizer> outer_;
  Codec codec_;
  uint64_t step_;
  TensorReader& global_;
  std::vector<UpdateFile>& updates_;
  Layout model_;
  std::vector<std::string> state_names_;
  size_t dropped_;
  size_t block_;
  std::unique_ptr<Aggregator> aggregator_;
  // Null if buffers use the same rule as parameters.
  std::unique_ptr<Aggregator> for_buffers_;
  // Null unless the job has privacy.
  std::unique_ptr<PrivateMean> private_;
  bool noisy_ = false;
  // Scratch space, each for one block.
  std::vector<char> bytes_;
  std::vector<char> merged_bytes_;
  std::vector<double> own_;
  std::vector<double> base_;
  std::vector<double> merged_;
  std::vector<std::vector<double>> states_;
  std::vector<float> scales_;
  std::vector<float> change_;
};

}  // namespace

std::string ShardStateName(uint32_t shard) { return absl::StrCat("regatta/shard_state/", shard); }

absl::StatusOr<uint32_t> MergeUpdates(const v1::JobSpec& spec, uint64_t outer_step,
                                      TensorReader& global, std::vector<UpdateFile>& updates,
                                      const Path& out, const Opening& opening) {
  return Merger(spec, outer_step, global, updates, opening).Run(out);
}

}  // namespace regatta
