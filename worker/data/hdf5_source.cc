#include "worker/data/hdf5_source.h"

#include <hdf5.h>

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/sync.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/data/labels.h"
#include "worker/data/partition.h"
#include "worker/data/watched_files.h"

namespace regatta {
namespace {

constexpr double kMaxSampleValues = 1 << 28;
constexpr size_t kMaxDimensions = 9;
constexpr size_t kChunkCacheBytes = 128 << 20;
constexpr size_t kChunkCacheSlots = 10007;
constexpr size_t kLabelValuesAtOnce = 1 << 16;
// Workers compare this many samples, beside all the labels.
constexpr size_t kDigestedSamples = 64;

// The library may have been built without locks of its own.
Mutex& LibraryMutex() {
  static Mutex mutex;
  return mutex;
}

// It closes whatever kind of object it has.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(id) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (id_ >= 0) H5Idec_ref(id_);
  }
  hid_t operator*() const { return id_; }

 private:
  hid_t id_;
};

std::string ListArrays(hid_t file) {
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5L_info2_t*, void* list) {
    static_cast<std::vector<std::string>*>(list)->push_back(Quoted(name));
    return 0;
  };
  H5Lvisit2(file, H5_INDEX_NAME, H5_ITER_INC, add, &names);
  return Printable(absl::StrJoin(names, ", "), 500);
}

herr_t RefuseLink(const char*, const char*, const char*, const char*, unsigned*, hid_t, void* met) {
  *static_cast<bool*>(met) = true;
  return -1;
}

bool IsStoredElsewhere(hid_t array) {
  if (array < 0) return false;
  const Handle storage(H5Dget_create_plist(array));
  return H5Pget_external_count(*storage) > 0 || H5Pget_layout(*storage) == H5D_VIRTUAL;
}

// Numbers with one entry for each sample.
class Array {
 public:
  // If `confined`, it may not lead to other files, which could be anywhere.
  static absl::StatusOr<std::shared_ptr<Array>> Open(const Path& path, const std::string& name,
                                                     std::string_view field, bool confined) {
    RETURN_IF_ERROR(File::OpenToRead(path).status());
    const Lock lock(LibraryMutex());
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    const Handle access(H5Pcreate(H5P_FILE_ACCESS));
    H5Pset_cache(*access, 0, kChunkCacheSlots, kChunkCacheBytes, 1);
    // Otherwise a network file system without locks refuses it.
    H5Pset_file_locking(*access, /*use_file_locking=*/false, /*ignore_when_disabled=*/true);
    const Handle file(H5Fopen(path.c_str(), H5F_ACC_RDONLY, *access));
    if (*file < 0)
      return absl::InvalidArgumentError(path.string() + " is not an HDF5 file, or is truncated.");
    const Handle links(H5Pcreate(H5P_DATASET_ACCESS));
    bool elsewhere = false;
    if (confined) H5Pset_elink_cb(*links, RefuseLink, &elsewhere);
    auto array = std::make_shared<Array>(H5Dopen2(*file, name.c_str(), *links),
                                         absl::StrCat(path.string(), ": ", Quoted(name)));
    if (confined && (elsewhere || IsStoredElsewhere(*array->data_))) {
      return absl::PermissionDeniedError(
          array->name_ +
          " is in other files. Copy it into this one, or start the worker with --allow-any-path.");
    }
    if (*array->data_ < 0) {
      return absl::InvalidArgumentError(absl::StrCat(path.string(), " has no array ", Quoted(name),
                                                     ". Set data.hdf5.", field, " to one of ",
                                                     ListArrays(*file), "."));
    }
    RETURN_IF_ERROR(Prefixed(array->name_, array->Inspect()));
    return array;
  }

  Array(hid_t data, std::string name) : data_(data), name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  size_t size() const { return extents_[0]; }
  std::vector<uint32_t> shape() const { return {extents_.begin() + 1, extents_.end()}; }
  size_t values() const { return values_; }
  bool whole() const { return whole_; }
  bool bytes() const { return bytes_; }

  // Whole entries from `first` on. `T` is float or double.
  template <typename T>
  absl::Status Read(size_t first, std::span<T> out) const {
    std::vector<hsize_t> start(extents_.size());
    std::vector<hsize_t> counts = extents_;
    start[0] = first;
    counts[0] = out.size() / values_;
    const Lock lock(LibraryMutex());
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    const Handle from(H5Dget_space(*data_));
    const Handle to(H5Screate_simple(static_cast<int>(counts.size()), counts.data(), nullptr));
    H5Sselect_hyperslab(*from, H5S_SELECT_SET, start.data(), nullptr, counts.data(), nullptr);
    if (H5Dread(*data_, std::is_same_v<T, float> ? H5T_NATIVE_FLOAT : H5T_NATIVE_DOUBLE, *to, *from,
                H5P_DEFAULT, out.data()) >= 0)
      return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat(name_, " cannot be read at sample ", first,
                     ". It is damaged, or has a compression other than gzip or szip."));
  }

 private:
  absl::Status Inspect() {
    const Handle type(H5Dget_type(*data_));
    const Handle space(H5Dget_space(*data_));
    const H5T_class_t kind = H5Tget_class(*type);
    // h5py stores booleans as an enumeration.
    if (kind != H5T_INTEGER && kind != H5T_FLOAT && kind != H5T_ENUM)
      return absl::InvalidArgumentError("it does not hold numbers.");
    whole_ = kind != H5T_FLOAT;
    bytes_ = kind == H5T_INTEGER && H5Tget_size(*type) == 1 && H5Tget_sign(*type) == H5T_SGN_NONE;
    extents_.resize(std::max(0, H5Sget_simple_extent_ndims(*space)));
    H5Sget_simple_extent_dims(*space, extents_.data(), nullptr);
    double values = 1;
    for (size_t i = 1; i < extents_.size(); ++i) values *= static_cast<double>(extents_[i]);
    if (extents_.empty() || extents_.size() > kMaxDimensions || extents_[0] == 0 ||
        extents_[0] > std::numeric_limits<int32_t>::max() || values == 0 ||
        values > kMaxSampleValues) {
      return absl::InvalidArgumentError(
          absl::StrCat("its shape [", absl::StrJoin(extents_, ", "),
                       "] is not 1 to 2^31 samples of 1 to 2^28 values."));
    }
    values_ = static_cast<size_t>(values);
    return absl::OkStatus();
  }

  Handle data_;
  std::string name_;
  std::vector<hsize_t> extents_;
  size_t values_ = 0;
  bool whole_ = false;
  bool bytes_ = false;
};

bool HoldsPixels(const Array& inputs) { return inputs.bytes() && inputs.shape().size() >= 2; }

class ArrayReader final : public SampleReader {
 public:
  // `channels` is 1 unless they are stored last.
  ArrayReader(std::shared_ptr<Array> inputs, size_t channels)
      : inputs_(std::move(inputs)), channels_(channels) {}

  absl::Status Read(uint32_t row, std::optional<uint64_t> /*seed*/,
                    std::span<float> out) const override {
    std::vector<float> stored(out.size());
    RETURN_IF_ERROR(inputs_->Read(row, std::span(stored)));
    if (!AllFinite(DType::kF32,
                   {reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(float)})) {
      return absl::InvalidArgumentError(
          absl::StrCat(inputs_->name(), " holds NaN or infinity in sample ", row, "."));
    }
    const float divisor = HoldsPixels(*inputs_) ? 255 : 1;
    const size_t plane = out.size() / channels_;
    for (size_t channel = 0; channel < channels_; ++channel) {
      for (size_t i = 0; i < plane; ++i)
        out[channel * plane + i] = stored[i * channels_ + channel] / divisor;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<uint32_t> Digest(uint32_t row, uint32_t crc) const override {
    std::vector<float> stored(inputs_->values());
    RETURN_IF_ERROR(inputs_->Read(row, std::span(stored)));
    return Crc32({reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(float)},
                 crc);
  }

 private:
  std::shared_ptr<Array> inputs_;
  size_t channels_;
};

absl::StatusOr<Samples> SamplesOf(const std::shared_ptr<Array>& inputs,
                                  const v1::Data::Hdf5& settings) {
  Samples samples{.shape = inputs->shape()};
  std::vector<uint32_t>& shape = samples.shape;
  if (settings.channels_last()) {
    if (shape.size() != 3)
      return absl::InvalidArgumentError(
          absl::StrCat(inputs->name(), " has samples of ", DescribeShape(shape),
                       ", and channels_last needs three dimensions."));
    std::ranges::rotate(shape, shape.end() - 1);
  }
  samples.reader = std::make_shared<ArrayReader>(inputs, settings.channels_last() ? shape[0] : 1);
  if (shape.empty() || (shape.size() == 2 && HoldsPixels(*inputs))) shape.insert(shape.begin(), 1);
  samples.rows = FirstIndices(inputs->size());
  return samples;
}

absl::Status ReadArrays(const v1::JobSpec& spec, const std::string& name,
                        const DataContext& context, Dataset& data, Samples& part) {
  const v1::Data::Hdf5& settings = spec.data().hdf5();
  ASSIGN_OR_RETURN(const Path path, context.ResolveFile(name));
  RETURN_IF_ERROR(WatchFile(path));
  ASSIGN_OR_RETURN(const auto inputs,
                   Array::Open(path, settings.inputs(), "inputs", !context.allow_any_path));
  ASSIGN_OR_RETURN(const auto labels,
                   Array::Open(path, settings.labels(), "labels", !context.allow_any_path));
  if (labels->size() != inputs->size()) {
    return absl::InvalidArgumentError(
        absl::StrCat(labels->name(), " has ", Counted(labels->size(), "label"), ", but there are ",
                     Counted(inputs->size(), "sample"), "."));
  }
  ASSIGN_OR_RETURN(part, SamplesOf(inputs, settings));
  data.pixels = HoldsPixels(*inputs);
  const size_t width = labels->values();
  for (std::vector<double> block; part.size() < labels->size(); context.tick()) {
    block.resize(
        std::min(std::max<size_t>(kLabelValuesAtOnce / width, 1), labels->size() - part.size()) *
        width);
    RETURN_IF_ERROR(labels->Read(part.size(), std::span(block)));
    for (size_t at = 0; at < block.size(); at += width) {
      const absl::Status added =
          AddLabel(spec, std::span(block).subspan(at, width), labels->whole(), data, part);
      if (!added.ok())
        return Prefixed(absl::StrCat(labels->name(), ", sample ", part.size()), added);
    }
  }
  std::vector<float> values(inputs->values());
  for (size_t row = 0; row < part.size(); row += part.size() / kDigestedSamples + 1) {
    RETURN_IF_ERROR(part.reader->Read(row, std::nullopt, values));
    data.crc = Crc32({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)},
                     data.crc);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Dataset> LoadHdf5(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Hdf5& settings = spec.data().hdf5();
  Dataset data;
  RETURN_IF_ERROR(ReadArrays(spec, settings.path(), context, data, data.train));
  if (settings.has_test_path()) {
    RETURN_IF_ERROR(ReadArrays(spec, settings.test_path(), context, data, data.test));
  } else {
    HoldOut(spec, data);
  }
  return data;
}

absl::StatusOr<Samples> OpenHdf5Inputs(const Path& path, const v1::Data::Hdf5& settings) {
  ASSIGN_OR_RETURN(const auto inputs,
                   Array::Open(path, settings.inputs(), "inputs", /*confined=*/false));
  ASSIGN_OR_RETURN(Samples samples, SamplesOf(inputs, settings));
  samples.labels.resize(samples.rows.size());
  return samples;
}

}  // namespace regatta
