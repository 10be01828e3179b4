#include "worker/native/training/module_places.h"

#include <caffe2/serialize/read_adapter_interface.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <map>
#include <optional>

#include "common/json/document.h"

namespace regatta {
namespace {

// LibTorch reads an uncompressed record straight into the memory that becomes its storage. So where
// each read went tells where a storage came from.
class WatchedArchive final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit WatchedArchive(std::string_view file) : file_(file) {}

  size_t size() const override { return file_.size(); }
  size_t read(uint64_t position, void* into, size_t bytes, const char* /*what*/) const override {
    origins_[into] = position;
    return position < file_.size() ? file_.copy(static_cast<char*>(into), bytes, position) : 0;
  }

  std::optional<uint64_t> OriginOf(const at::Storage& storage) const {
    const auto found = origins_.find(storage.data());
    if (found == origins_.end() || found->second >= file_.size()) return std::nullopt;
    // That memory may have been freed and used again since.
    const std::string_view held(static_cast<const char*>(storage.data()), storage.nbytes());
    if (!file_.substr(found->second).starts_with(held)) return std::nullopt;
    return found->second;
  }

 private:
  std::string_view file_;
  mutable std::map<const void*, uint64_t> origins_;
};

int64_t LastElementOf(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return last;
}

// Whether two tensors overlap in a storage and one of them is trained. A trainer gives each its own
// memory, and then one storage cannot hold them both.
bool TrainedOverEachOther(const at::Tensor& one, const at::Tensor& other) {
  return (one.requires_grad() || other.requires_grad()) && !one.is_set_to(other) &&
         one.storage_offset() <= LastElementOf(other) &&
         other.storage_offset() <= LastElementOf(one);
}

}  // namespace

std::string FindPlaces(std::string_view module) {
  const auto archive = std::make_shared<WatchedArchive>(module);
  const torch::jit::Module loaded =
      torch::jit::load(archive, at::Device(at::kCPU), /*load_debug_files=*/false);
  std::map<uint64_t, std::map<std::string, at::Tensor>> by_record;
  for (const auto& [name, value] : loaded.named_attributes()) {
    if (!value.isTensor() || !value.toTensor().has_storage()) continue;
    if (const std::optional<uint64_t> record = archive->OriginOf(value.toTensor().storage()))
      by_record[*record][name] = value.toTensor();
  }
  Json places = Json::object();
  for (const auto& [record, tensors] : by_record) {
    for (const auto& [name, tensor] : tensors) {
      const auto clashes = [&](const auto& other) {
        // NOLINTNEXTLINE(modernize-type-traits): it mistakes a binding for a trait's member.
        return TrainedOverEachOther(tensor, other.second);
      };
      if (std::ranges::any_of(tensors, clashes)) continue;
      places[name] = {{"record", record},
                      {"width", tensor.element_size()},
                      {"shape", tensor.sizes().vec()},
                      {"offset", tensor.storage_offset()},
                      {"strides", tensor.strides().vec()}};
    }
  }
  return places.dump();
}

}  // namespace regatta
