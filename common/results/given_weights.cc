#include "common/results/given_weights.h"

#include "absl/strings/str_cat.h"
#include "common/job/traits.h"
#include "common/results/manifest.h"
#include "common/results/model_files.h"

namespace regatta {
namespace {

absl::Status Unusable(std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("model.init_from: ", problem));
}

// Whether a model.pt and the model.safetensors beside it are both still as Regatta wrote them, and
// so hold the same weights. The manifest may be up to two folders above, as it is for
// best/client_0/.
bool HasTwin(const Path& archive) {
  const Path file = std::filesystem::absolute(archive).lexically_normal();
  Path folder = file.parent_path();
  for (int depth = 0; depth < 3; ++depth, folder = folder.parent_path()) {
    if (!Exists(folder / kManifestFile)) continue;
    const absl::StatusOr<Manifest> manifest = Manifest::Read(folder);
    Path name = file.lexically_relative(folder);
    return manifest.ok() && manifest->Wrote(folder, name) &&
           manifest->Wrote(folder, name.replace_filename(kModelFile));
  }
  return false;
}

}  // namespace

absl::StatusOr<Path> FindGivenWeights(const v1::JobSpec& job, const Path& folder) {
  if (StartsFromJob(job)) {
    return Unusable(
        "only a job that is submitted can start from another job. Download that one, and name the "
        "folder.");
  }
  Path given = folder / job.model().init_from();
  if (given.filename() == "model.pt" && HasTwin(given)) return given.parent_path() / kModelFile;
  if (std::error_code absent; !std::filesystem::is_directory(given, absent)) return given;
  for (const char* name : {kModelFile, kAdapterFile}) {
    if (Exists(given / name)) return given / name;
  }
  return Unusable(absl::StrCat(
      given.string(), Exists(given / "client_0")
                          ? " has a model for each client. Name one folder, such as its client_0."
                          : " has no model.safetensors. Name a folder of results, or a file."));
}

}  // namespace regatta
