#include "common/results/module_file.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/results/model_files.h"
#include "common/tensor/splice.h"

namespace regatta {
namespace {

constexpr uint64_t kMaxModuleBytes = uint64_t{4} << 30;

}  // namespace

absl::StatusOr<std::string> ReadModule(const Path& path) {
  absl::StatusOr<std::string> bytes = ReadWholeFile(path, kMaxModuleBytes);
  if (!bytes.ok())
    return absl::InvalidArgumentError(
        absl::StrCat("model.torchscript.path: ", bytes.status().message()));
  // Of the two kinds of zip archive that PyTorch writes, only a module's has this entry.
  if (bytes->starts_with("PK") && absl::StrContains(*bytes, "/constants.pkl")) return bytes;
  return absl::InvalidArgumentError(absl::StrCat(
      "model.torchscript.path: ", path.string(),
      " is not TorchScript. Write it with torch.jit.script(module).save(path), not torch.save."));
}

Layout ModuleLayout(uint64_t bytes) { return {{std::string(kModuleTensor), DType::kU8, {bytes}}}; }

absl::Status CheckModuleLayout(const Layout& layout) {
  return CheckSameLayout(ModuleLayout(std::min(TotalBytes(layout), kMaxModuleBytes)), layout);
}

ChunkSource ModuleSource(std::string_view bytes) {
  return
      [bytes](size_t /*tensor*/, uint64_t offset, std::span<char> out) -> absl::StatusOr<uint32_t> {
        bytes.copy(out.data(), out.size(), offset);
        return Crc32({out.data(), out.size()});
      };
}

absl::Status TakeModuleOut(const Path& folder) {
  ASSIGN_OR_RETURN(TensorReader file, TensorReader::OpenStored(folder / kModelFile));
  const std::optional<size_t> module = file.Find(std::string(kModuleTensor));
  if (!module) return absl::OkStatus();
  std::string bytes(file.layout()[*module].Bytes(), '\0');
  RETURN_IF_ERROR(file.Read(*module, bytes).status());
  RETURN_IF_ERROR(WriteWholeFile(folder / kModuleFile, bytes));
  Splice rest;
  rest.Add(std::move(file), [](const TensorInfo& tensor) { return tensor.name != kModuleTensor; });
  // It stays open.
  Discard(folder / kModelFile);
  return rest.Write(folder / kModelFile);
}

}  // namespace regatta
