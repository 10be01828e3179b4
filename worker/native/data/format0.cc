#include "worker/native/data/format0.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/tensor/dtype.h"

namespace regatta {

absl::Status DigestValuesAsFormat0(size_t most, Dataset& data) {
  for (const Samples* part : {&data.train, &data.test}) {
    std::vector<float> values(part->ValuesPerSample());
    for (size_t i = 0; i < part->size(); i += part->size() / most + 1) {
      RETURN_IF_ERROR(part->reader->Read(part->rows[i], std::nullopt, values));
      data.found.set_digest(
          Crc32({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)},
                data.found.digest()));
    }
  }
  return absl::OkStatus();
}

void DigestNamesAsFormat0(const Path& root, const std::vector<Path>& files, Dataset& data) {
  for (const Path& file : files) {
    std::error_code gone;
    data.found.set_digest(Crc32(absl::StrCat(file.lexically_relative(root).string(), " ",
                                             std::filesystem::file_size(file, gone)),
                                data.found.digest()));
  }
}

void StripToFormat0(v1::DataSummary& summary) {
  summary.clear_format();
  summary.clear_input_type();
  summary.clear_divide_by();
  summary.clear_whole_targets();
  summary.clear_holdout();
  summary.clear_notes();
  summary.clear_class_rows();
  summary.clear_unmatched();
}

}  // namespace regatta
