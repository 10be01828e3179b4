#include "worker/native/data/hdf5_array.h"

#include <hdf5.h>
#include <liblzf/lzf.h>

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/sync.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr double kMaxSampleValues = 1 << 28;
constexpr size_t kMaxDimensions = 9;
constexpr size_t kChunkCacheBytes = 128 << 20;
constexpr size_t kChunkCacheSlots = 10007;
// The number under which h5py's compression is registered.
constexpr H5Z_filter_t kLzfFilter = 32000;
// Three bytes of LZF give at most 264.
constexpr size_t kLzfExpansion = 88;

// The library may have been built without locks of its own.
Mutex& LibraryMutex() {
  static Mutex mutex;
  return mutex;
}

// Owns an HDF5 object of any kind, and closes it.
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

herr_t RefuseLink(const char*, const char*, const char*, const char*, unsigned*, hid_t, void* met) {
  *static_cast<bool*>(met) = true;
  return -1;
}

bool IsStoredElsewhere(hid_t array) {
  if (array < 0) return false;
  const Handle storage(H5Dget_create_plist(array));
  return H5Pget_external_count(*storage) > 0 || H5Pget_layout(*storage) == H5D_VIRTUAL;
}

// Replaces a chunk by what it decompresses to, and gives that size, or zero. h5py stores the
// chunk's own size as the filter's third setting.
size_t DecompressLzf(unsigned /*flags*/, size_t count, const unsigned* settings, size_t bytes,
                     size_t* capacity, void** chunk) {
  // Filters such as a checksum may have added a little.
  const size_t room = std::min<size_t>(
      bytes * kLzfExpansion, count >= 3 && settings[2] > 0 ? size_t{settings[2]} + 1024
                                                           : std::numeric_limits<unsigned>::max());
  void* plain = H5allocate_memory(room, /*clear=*/false);
  const size_t size = plain == nullptr ? 0 : lzf_decompress(*chunk, bytes, plain, room);
  if (size > 0) {
    std::swap(plain, *chunk);
    *capacity = room;
  }
  H5free_memory(plain);
  return size;
}

// The caller holds the lock.
absl::StatusOr<hid_t> OpenFile(const Path& path) {
  RETURN_IF_ERROR(File::OpenToRead(path).status());
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const H5Z_class2_t lzf{H5Z_CLASS_T_VERS, kLzfFilter,   0, 1, "lzf", nullptr,
                         nullptr,          DecompressLzf};
  H5Zregister(&lzf);
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  H5Pset_cache(*access, 0, kChunkCacheSlots, kChunkCacheBytes, 1);
  // With locking on, a network file system that has no locks would refuse to open the file.
  H5Pset_file_locking(*access, /*use_file_locking=*/false, /*ignore_when_disabled=*/true);
  const hid_t file = H5Fopen(path.c_str(), H5F_ACC_RDONLY, *access);
  if (file >= 0) return file;
  return absl::InvalidArgumentError(path.string() + " is not an HDF5 file, or is truncated.");
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListHdf5(const Path& path) {
  const Lock lock(LibraryMutex());
  ASSIGN_OR_RETURN(const hid_t opened, OpenFile(path));
  const Handle file(opened);
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5L_info2_t*, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  H5Lvisit2(*file, H5_INDEX_NAME, H5_ITER_INC, add, &names);
  return names;
}

absl::StatusOr<std::shared_ptr<Hdf5Array>> Hdf5Array::Open(const Path& path,
                                                           const std::string& name, bool confined) {
  // The array is declared before the lock so that it outlives the lock, since its destructor takes
  // the same mutex.
  std::shared_ptr<Hdf5Array> array;
  const Lock lock(LibraryMutex());
  ASSIGN_OR_RETURN(const hid_t opened, OpenFile(path));
  const Handle file(opened);
  const Handle links(H5Pcreate(H5P_DATASET_ACCESS));
  bool elsewhere = false;
  if (confined) H5Pset_elink_cb(*links, RefuseLink, &elsewhere);
  array = std::make_shared<Hdf5Array>(H5Dopen2(*file, name.c_str(), *links),
                                      absl::StrCat(path.string(), ": ", Quoted(name)));
  if (confined && (elsewhere || IsStoredElsewhere(array->handle_))) {
    return absl::PermissionDeniedError(
        array->name_ +
        " is in other files. Copy it into this one, or start the worker with --allow-any-path.");
  }
  if (array->handle_ < 0)
    return absl::NotFoundError(absl::StrCat(path.string(), " has no array ", Quoted(name), "."));
  RETURN_IF_ERROR(Prefixed(array->name_, array->Inspect()));
  return array;
}

Hdf5Array::~Hdf5Array() {
  const Lock lock(LibraryMutex());
  const Handle closed(handle_);
}

template <typename T>
absl::Status Hdf5Array::Read(size_t first, std::span<T> out) const {
  std::vector<hsize_t> start(extents_.size());
  std::vector<hsize_t> counts(extents_.begin(), extents_.end());
  start[0] = first;
  counts[0] = out.size() / values_;
  const Lock lock(LibraryMutex());
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Handle from(H5Dget_space(handle_));
  const Handle to(H5Screate_simple(static_cast<int>(counts.size()), counts.data(), nullptr));
  H5Sselect_hyperslab(*from, H5S_SELECT_SET, start.data(), nullptr, counts.data(), nullptr);
  if (H5Dread(handle_, std::is_same_v<T, float> ? H5T_NATIVE_FLOAT : H5T_NATIVE_DOUBLE, *to, *from,
              H5P_DEFAULT, out.data()) >= 0)
    return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(name_, " cannot be read at sample ", first,
                   ". It is damaged, or has a compression other than gzip, szip or LZF."));
}
template absl::Status Hdf5Array::Read(size_t, std::span<float>) const;
template absl::Status Hdf5Array::Read(size_t, std::span<double>) const;

absl::Status Hdf5Array::Inspect() {
  const Handle type(H5Dget_type(handle_));
  const Handle space(H5Dget_space(handle_));
  const H5T_class_t kind = H5Tget_class(*type);
  // h5py stores booleans as an enumeration.
  if (kind != H5T_INTEGER && kind != H5T_FLOAT && kind != H5T_ENUM)
    return absl::InvalidArgumentError(
        "it does not hold numbers. Store labels as whole numbers, and name them in label_map.");
  const bool bytes =
      kind == H5T_INTEGER && H5Tget_size(*type) == 1 && H5Tget_sign(*type) == H5T_SGN_NONE;
  type_ = bytes ? "bytes" : kind == H5T_FLOAT ? "reals" : "integers";
  std::vector<hsize_t> extents(std::max(0, H5Sget_simple_extent_ndims(*space)));
  H5Sget_simple_extent_dims(*space, extents.data(), nullptr);
  extents_.assign(extents.begin(), extents.end());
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

}  // namespace regatta
