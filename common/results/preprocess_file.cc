#include "common/results/preprocess_file.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/results/model_files.h"
#include "common/results/results.h"

namespace regatta {

absl::StatusOr<std::string> ReadPreprocessFile(const Path& path) {
  constexpr size_t kMaxBytes = 32 << 20;
  ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(path, kMaxBytes));
  RETURN_IF_ERROR(Prefixed(path.string(), ParseDescription(bytes).status()));
  return DecodeText(bytes);
}

absl::StatusOr<std::string> PreprocessBeside(const Path& weights) {
  Path folder = weights.parent_path();
  if (folder.filename().string().starts_with("client_")) folder = folder.parent_path();
  if (weights.filename() != kModelFile || !Exists(folder / kPreprocessFile)) return "";
  return ReadPreprocessFile(folder / kPreprocessFile);
}

}  // namespace regatta
