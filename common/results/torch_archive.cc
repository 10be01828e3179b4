// A PyTorch archive is an uncompressed zip file: data.pkl is a pickle that describes the tensors,
// and data/KEY holds the raw bytes of each storage.
#include "common/results/torch_archive.h"

#include <zip.h>

#include <array>
#include <memory>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

// In the order of DType.
constexpr std::array<const char*, 10> kStorages = {"Double", "Float", "Half", "BFloat16", "Long",
                                                   "Int",    "Short", "Char", "Byte",     "Bool"};

// The few opcodes of pickle protocol 2 that a state dict needs.
constexpr std::string_view kStart = "\x80\x02";
constexpr std::string_view kNewOrderedDict = "ccollections\nOrderedDict\n)R";
constexpr std::string_view kFalse = "\x89";
constexpr std::string_view kMark = "(";
constexpr std::string_view kTuple = "t";
constexpr std::string_view kCall = "R";
constexpr std::string_view kPersistentId = "Q";
constexpr std::string_view kSetItems = "u";
constexpr std::string_view kStop = ".";

template <typename T>
std::string Raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string Text(std::string_view text) {
  return absl::StrCat("X", Raw(static_cast<uint32_t>(text.size())), text);
}

std::string Number(uint64_t value) { return "\x8a\x08" + Raw(value); }

std::string Numbers(const std::vector<uint64_t>& values) {
  std::string tuple(kMark);
  for (const uint64_t value : values) tuple += Number(value);
  return absl::StrCat(tuple, kTuple);
}

std::string PickleTensor(const TensorInfo& tensor, size_t key) {
  std::vector<uint64_t> strides(tensor.shape.size(), 1);
  for (size_t i = strides.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * tensor.shape[i - 1];
  const std::string storage = absl::StrCat(
      kMark, Text("storage"), "ctorch\n", kStorages[static_cast<size_t>(tensor.dtype)], "Storage\n",
      Text(absl::StrCat(key)), Text("cpu"), Number(tensor.Elements()), kTuple, kPersistentId);
  // Its arguments: storage, offset, shape, strides, requires_grad and hooks.
  return absl::StrCat("ctorch._utils\n_rebuild_tensor_v2\n", kMark, storage, Number(0),
                      Numbers(tensor.shape), Numbers(strides), kFalse, kNewOrderedDict, kTuple,
                      kCall);
}

std::string PickleStateDict(const Layout& layout) {
  std::string pickle = absl::StrCat(kStart, kNewOrderedDict, kMark);
  for (size_t key = 0; key < layout.size(); ++key) {
    const std::string tensor = PickleTensor(layout[key], key);
    absl::StrAppend(&pickle, Text(layout[key].name), tensor);
    for (const std::string& alias : layout[key].aliases)
      absl::StrAppend(&pickle, Text(alias), tensor);
  }
  return absl::StrCat(pickle, kSetItems, kStop);
}

// Adds records so that the bytes of each start on 64, as PyTorch's own do. Tensors are then aligned
// when the file is mapped.
class RecordAdder {
 public:
  explicit RecordAdder(zip_t* zip) : zip_(zip) {}

  // `bytes` must live until the archive is closed.
  bool Add(const std::string& name, std::string_view bytes) {
    return Add(name, zip_source_buffer(zip_, bytes.data(), bytes.size(), 0), bytes.size());
  }

  bool Add(const std::string& name, zip_source_t* source, uint64_t bytes) {
    if (source == nullptr) return false;
    const std::string path = "model/" + name;
    const zip_int64_t index = zip_file_add(zip_, path.c_str(), source, 0);
    if (index < 0) {
      zip_source_free(source);
      return false;
    }
    // libzip does not say where a record will lie. Before it come its header, its name, the start
    // of the field that pads it, and for a large one Zip64's field.
    end_ += 30 + path.size() + 4 + (bytes > ZIP_UINT32_MAX ? 20 : 0);
    const uint64_t padding = (kZeros.size() - end_ % kZeros.size()) % kZeros.size();
    end_ += padding + bytes;
    return zip_file_extra_field_set(zip_, index, kPaddingField, ZIP_EXTRA_FIELD_NEW, kZeros.data(),
                                    padding, ZIP_FL_LOCAL) == 0 &&
           zip_set_file_compression(zip_, index, ZIP_CM_STORE, 0) == 0 &&
           zip_file_set_dostime(zip_, index, 0, kFirstDosDate, 0) == 0 &&
           zip_file_set_external_attributes(zip_, index, 0, ZIP_OPSYS_UNIX, kOrdinaryFile) == 0;
  }

 private:
  static constexpr std::array<zip_uint8_t, 64> kZeros = {};
  // "FB", which is what PyTorch pads with.
  static constexpr zip_uint16_t kPaddingField = 0x4246;
  static constexpr zip_uint16_t kFirstDosDate = 1 << 5 | 1;
  static constexpr zip_uint32_t kOrdinaryFile = 0100644U << 16;

  zip_t* zip_;
  uint64_t end_ = 0;
};

}  // namespace

absl::Status WriteTorchArchive(const TensorReader& tensors, const Path& out) {
  const Layout& layout = tensors.layout();
  const std::string pickle = PickleStateDict(layout);
  zip_t* zip = zip_open(out.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  if (zip == nullptr) return FileError(errno, "write", out);
  RecordAdder records(zip);
  bool ok = records.Add("data.pkl", pickle) && records.Add("byteorder", "little") &&
            records.Add("version", "3\n");
  for (size_t key = 0; ok && key < layout.size(); ++key) {
    const std::string name = absl::StrCat("data/", key);
    const auto bytes = static_cast<zip_int64_t>(layout[key].Bytes());
    // To libzip, a length of zero means the rest of the file.
    ok = bytes == 0 ? records.Add(name, "")
                    : records.Add(name,
                                  zip_source_file(zip, tensors.path().c_str(),
                                                  tensors.FileOffset(key), bytes),
                                  bytes);
  }
  if (ok && zip_close(zip) == 0) return absl::OkStatus();
  const absl::Status error =
      absl::InternalError(absl::StrCat("cannot write ", out.string(), ": ", zip_strerror(zip)));
  zip_discard(zip);
  return error;
}

}  // namespace regatta
