#include "common/results/module_file.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/traits.h"
#include "common/json/document.h"
#include "common/results/module_records.h"

namespace regatta {
namespace {

constexpr uint64_t kMaxModuleBytes = uint64_t{4} << 30;

// Writes a tensor's contiguous `values` to their place in the module. False if the place does not
// fit them.
bool Scatter(const TensorInfo& tensor, std::string_view values, const Json& place,
             ModuleRecords& records) {
  const std::span<char> record = records.At(place.at("record").get<uint64_t>());
  const uint64_t width = ElementSize(tensor.dtype);
  std::vector<uint64_t> shape = place.at("shape");
  const std::vector<uint64_t> strides = place.at("strides");
  if (shape != tensor.shape || strides.size() != shape.size() || place.at("width") != width)
    return false;
  // The last dimensions are copied at once, as far as they are contiguous.
  uint64_t run = 1;
  for (; !shape.empty() && (shape.back() == 1 || strides[shape.size() - 1] == run);
       shape.pop_back())
    run *= shape.back();
  const uint64_t offset = place.at("offset");
  const uint64_t room = record.size() / width;
  for (uint64_t piece = 0; piece * run < tensor.Elements(); ++piece) {
    uint64_t at = offset;
    for (uint64_t d = shape.size(), rest = piece; d > 0; rest /= shape[--d])
      at += rest % shape[d - 1] * strides[d - 1];
    if (at > room || run > room - at) return false;
    values.copy(&record[at * width], run * width, piece * run * width);
  }
  return true;
}

// False unless every tensor has a place.
absl::StatusOr<bool> FillModule(std::string& module, std::string_view places_text,
                                TensorReader& model) try {
  const Json places = ParseDocument(places_text).value_or(Json());
  ModuleRecords records(module);
  std::string values;
  for (size_t i = 0; i < model.layout().size(); ++i) {
    const TensorInfo& tensor = model.layout()[i];
    if (tensor.Elements() == 0) continue;
    values.resize(tensor.Bytes());
    RETURN_IF_ERROR(model.Read(i, values).status());
    if (!Scatter(tensor, values, places.at(tensor.name), records)) return false;
  }
  records.Seal();
  return true;
} catch (const Json::exception&) {
  return false;
}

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

absl::Status WriteModule(const Attachments& attachments, TensorReader& model, const Path& folder) {
  const std::string* given = FindAttachment(attachments, kModuleTensor);
  if (given == nullptr) return absl::DataLossError("the download lacks the job's module.");
  if (const std::string* places = FindAttachment(attachments, kPlacesTensor)) {
    std::string module = *given;
    ASSIGN_OR_RETURN(const bool filled, FillModule(module, *places, model));
    if (filled) return WriteWholeFile(folder / kModuleFile, module);
  }
  ASSIGN_OR_RETURN(TensorWriter packed,
                   TensorWriter::Create(folder / kPackedModuleFile, ModuleLayout(given->size())));
  RETURN_IF_ERROR(packed.Append(0, *given));
  return packed.Finish().status();
}

absl::StatusOr<std::string> ReadWrittenModule(const Path& path) {
  if (path.filename() != kPackedModuleFile) return ReadModule(path);
  ASSIGN_OR_RETURN(TensorReader packed, TensorReader::OpenStored(path));
  RETURN_IF_ERROR(CheckModuleLayout(packed.layout()));
  std::string bytes(TotalBytes(packed.layout()), '\0');
  RETURN_IF_ERROR(packed.Read(0, bytes).status());
  return bytes;
}

}  // namespace regatta
