#include "coordinator/cli/script_outputs.h"

#include <iostream>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/script_files.h"
#include "common/results/results.h"

namespace regatta {
namespace {

namespace fs = std::filesystem;

Path OutputsOf(const Path& state, const std::string& worker) {
  return state / "workers" / worker / (worker + ".outputs");
}

// Maps each output folder that has files to its place in the results. The state folder has only one
// job.
std::map<Path, Path> FoldersOf(const Path& state) {
  std::map<Path, Path> places;
  const auto add = [&](const Path& outputs, const Path& place) {
    for (const Path& job : EntriesOf(outputs)) {
      if (!EntriesOf(job).empty()) places[job] = place;
    }
  };
  add(state / "outputs", "out");
  if (Exists(state / "outputs")) return places;
  for (const Path& worker : EntriesOf(state / "workers"))
    add(OutputsOf(state, worker.filename()), Path(kPrivateFolder) / worker.filename());
  return places;
}

absl::Status Copy(const Path& from, const Path& to) {
  RETURN_IF_ERROR(ListOutputs(from).status());
  RETURN_IF_ERROR(MakePrivateFolders(to.parent_path()));
  std::error_code error;
  fs::copy(from, to, fs::copy_options::recursive, error);
  return error ? FileError(error.value(), "copy", from) : absl::OkStatus();
}

}  // namespace

absl::Status ShareOutputs(const Path& state, const std::string& worker) {
  const Path link = OutputsOf(state, worker);
  RETURN_IF_ERROR(MakePrivateFolders(state / "outputs"));
  RETURN_IF_ERROR(MakePrivateFolders(link.parent_path()));
  std::error_code error;
  if (!Exists(link)) fs::create_directory_symlink("../../outputs", link, error);
  return error ? FileError(error.value(), "write", link) : absl::OkStatus();
}

absl::StatusOr<std::string> StageOutputs(const Path& state, const Path& staging, const Path& out) {
  for (const auto& [folder, place] : FoldersOf(state)) {
    absl::Status copied = Copy(folder, staging / place);
    if (copied.ok()) continue;
    // The model's results do not depend on the script's files, so this is only a warning.
    std::cerr << "warning: " << copied.message() << '\n';
    for (const char* name : {"out", kPrivateFolder}) Discard(staging / name);
    if (!RescueOutputs(state, out)) return copied;
    break;
  }
  if (!Exists(staging / kPrivateFolder)) return "";
  return absl::StrCat("Each site's files: ", (out / kPrivateFolder).string(), "\n");
}

bool RescueOutputs(const Path& state, const Path& out) {
  const std::map<Path, Path> folders = FoldersOf(state);
  if (folders.empty()) return true;
  Path rescued = out / "unfinished";
  for (int n = 2; Exists(rescued); ++n) rescued = out / absl::StrCat("unfinished-", n);
  for (const auto& [folder, place] : folders) {
    std::error_code error;
    if (!MakePrivateFolders((rescued / place).parent_path()).ok()) return false;
    fs::rename(folder, rescued / place, error);
    if (error) return false;
  }
  std::cerr << "What the script wrote is in " << rescued.string() << ".\n";
  return true;
}

}  // namespace regatta
