#include "common/results/private_files.h"

#include <algorithm>
#include <functional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/results/results.h"

namespace regatta {
namespace {

// Names the private state that the model beside it was made from. Format 1 had none.
constexpr const char* kSourceFile = ".private-state";

std::optional<uint32_t> SourceOfModel(const Path& folder) {
  uint32_t name = 0;
  const bool known = absl::SimpleAtoi(ReadWholeFile(folder / kSourceFile, 64).value_or(""), &name);
  return known ? std::optional(name) : std::nullopt;
}

bool IsStateFile(const Path& file) { return file.filename().string().starts_with("state-"); }

// The model comes last, as it marks a folder as complete.
std::vector<std::string> OwnModelFiles() {
  std::vector<std::string> names = InheritedFiles();
  names.insert(names.end(), kModelFiles.begin(), kModelFiles.end());
  return names;
}

void RemoveOwnModel(const Path& folder) {
  Discard(folder / kSourceFile);
  for (const std::string& name : OwnModelFiles()) Discard(folder / name);
}

absl::Status MoveOwnModel(const Path& from, const Path& to, uint32_t source) {
  RETURN_IF_ERROR(MakePrivateFolders(to));
  RemoveOwnModel(to);
  Discard(from / kSourceFile);
  for (const std::string& name : OwnModelFiles()) {
    if (Exists(from / name)) RETURN_IF_ERROR(Publish(from / name, to / name));
  }
  return WriteWholeFile(to / kSourceFile, absl::StrCat(source));
}

}  // namespace

Path PrivateStateName(uint32_t name, uint64_t round) {
  return absl::StrFormat("state-%08x.round-%d", name, round);
}

std::vector<Path> PrivateStatesIn(const Path& folder) {
  std::vector<Path> files = EntriesOf(folder);
  std::erase_if(files, std::not_fn(IsStateFile));
  return files;
}

bool IsPrivateState(const Path& file, uint32_t name) {
  return file.stem() == PrivateStateName(name, 0).stem();
}

absl::Status ReplaceOwnModel(const Path& staging, const Path& folder, uint32_t name,
                             std::optional<uint32_t> best) {
  if (best && SourceOfModel(folder) == best)
    RETURN_IF_ERROR(MoveOwnModel(folder, folder / kBestFolder, *best));
  return MoveOwnModel(staging, folder, name);
}

void ApplyRelease(const Path& folder, const v1::JobRelease& release) {
  const auto discard_unless_kept = [&](const Path& file) {
    if (std::ranges::none_of(release.kept_states(), std::bind_front(IsPrivateState, file)))
      Discard(file);
  };
  if (release.everything()) {
    std::ranges::for_each(EntriesOf(folder), discard_unless_kept);
    if (EntriesOf(folder).empty()) Discard(folder);
    return;
  }
  const uint32_t last = release.last_private_state();
  const uint32_t best = release.has_best_private_state() ? release.best_private_state() : last;
  const std::optional<uint32_t> source = SourceOfModel(folder);
  const Path tensors = folder / kPrivateTensorsFile;
  for (const Path& state : PrivateStatesIn(folder)) {
    if (!IsPrivateState(state, last) || SameFile(state, tensors)) continue;
    // A file that is there already dates from before the job was extended.
    Discard(tensors);
    std::error_code unlinked;
    if (source != last) std::filesystem::create_hard_link(state, tensors, unlinked);
    if (unlinked) Publish(state, tensors).IgnoreError();
  }
  // If neither the model nor the private tensors of the last state are here, the remaining files
  // may be the only copies.
  if (source != last && !Exists(tensors)) return;
  std::ranges::for_each(PrivateStatesIn(folder), discard_unless_kept);
  if (source && source != last) {
    if (source == best && !MoveOwnModel(folder, folder / kBestFolder, best).ok()) return;
    RemoveOwnModel(folder);
  }
  if (best == last || SourceOfModel(folder / kBestFolder) != best) Discard(folder / kBestFolder);
}

absl::Status CopyOwnModels(const Path& folder, const Path& to) {
  RETURN_IF_ERROR(MakePrivateFolders(to));
  for (const Path& entry : EntriesOf(folder)) {
    std::error_code error;
    if (entry.filename() == kBestFolder) {
      RETURN_IF_ERROR(CopyOwnModels(entry, to / kBestFolder));
    } else if (entry.filename() != kSourceFile && std::filesystem::is_regular_file(entry, error)) {
      std::filesystem::copy_file(entry, to / entry.filename(), error);
    }
    if (error) return FileError(error.value(), "write", to / entry.filename());
  }
  return absl::OkStatus();
}

}  // namespace regatta
