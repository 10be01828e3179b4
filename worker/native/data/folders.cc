#include "worker/native/data/folders.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/readings.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

constexpr int kMaxDepth = 16;
constexpr auto kClutter = std::to_array<std::string_view>(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin",
     "system volume information", "lost+found", "@eadir", "icon\r"});
// The extensions of what lies beside samples: notes, annotations and scripts.
constexpr auto kCompanions = std::to_array<std::string_view>(
    {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml", ".html",
     ".log", ".py", ".ipynb", ".sh", ".xlsx"});

bool IsCompanion(const Path& file) {
  const std::string name = absl::AsciiStrToLower(file.filename().string());
  return name.starts_with("readme") || name.starts_with("licen") ||
         std::ranges::count(kCompanions, Path(name).extension().string()) > 0;
}

std::string NamesOf(const std::vector<Path>& paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const Path& path : paths) names.push_back(path.filename());
  std::ranges::sort(names);
  return FromData(ListSome(names));
}

}  // namespace

bool IsClutter(const Path& path) {
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  return name.starts_with('.') || std::ranges::count(kClutter, name) > 0;
}

absl::StatusOr<std::vector<Path>> ListFolders(const Path& root, const DataContext& context) {
  std::vector<Path> folders;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(root, error)) {
    if (std::error_code broken; !entry.is_directory(broken) || IsClutter(entry.path())) continue;
    RETURN_IF_ERROR(context.Resolve(entry.path()).status());
    folders.push_back(entry.path());
  }
  if (error) return FileError(error.value(), "read the folder", root);
  std::ranges::sort(folders);
  return folders;
}

absl::Status ListFiles(const Path& folder, std::span<const std::string_view> extensions,
                       const DataContext& context, Listing& listing) {
  std::vector<Path> samples;
  std::error_code error;
  std::filesystem::recursive_directory_iterator next(
      folder, std::filesystem::directory_options::follow_directory_symlink, error);
  for (; !error && next != std::default_sentinel; next.increment(error), context.tick()) {
    const Path& path = next->path();
    if (IsClutter(path)) {
      next.disable_recursion_pending();
      continue;
    }
    if (next.depth() > kMaxDepth)
      return absl::InvalidArgumentError(path.string() +
                                        " lies too deep. Does a symbolic link lead in a circle?");
    std::error_code broken;
    if (next->is_symlink(broken) || next->is_directory(broken))
      RETURN_IF_ERROR(context.Resolve(path).status());
    if (next->is_directory(broken)) continue;
    const bool regular = next->is_regular_file(broken);
    if (regular &&
        std::ranges::count(extensions, absl::AsciiStrToLower(path.extension().string())) > 0) {
      samples.push_back(path);
    } else if (IsCompanion(path) || context.format0 != nullptr) {
      listing.others.push_back(path);
    } else {
      return absl::InvalidArgumentError(absl::StrCat(
          path.string(),
          regular
              ? " is not of a kind that is read (" + absl::StrJoin(extensions, ", ") + "). Convert"
              : " is a broken link, or is no file. Restore",
          " it and any like it, or move them out of the folder."));
    }
  }
  if (error) return FileError(error.value(), "read the folder", folder);
  std::ranges::sort(samples);
  listing.samples.insert(listing.samples.end(), samples.begin(), samples.end());
  return absl::OkStatus();
}

void NoteOtherFiles(const Listing& listing, std::string_view where, v1::DataSummary& found) {
  if (listing.others.empty()) return;
  found.add_notes(absl::StrCat("left out of the ", where,
                               " data, for being no samples: ", NamesOf(listing.others)));
}

DataSplit SplitCalled(std::string_view word) {
  const std::string name = absl::AsciiStrToLower(word);
  if (name == "train" || name == "training") return DataSplit::kTrain;
  if (name == "val" || name == "valid" || name == "validation") return DataSplit::kValidation;
  return name == "test" || name == "testing" ? DataSplit::kTest : DataSplit::kNone;
}

DataSplit SplitNamedIn(std::string_view name) {
  DataSplit split = DataSplit::kNone;
  for (const std::string_view word : absl::StrSplit(name, absl::ByAnyChar("_-. 0123456789"))) {
    if (SplitCalled(word) != DataSplit::kNone) split = SplitCalled(word);
  }
  return split;
}

absl::StatusOr<SplitFolders> FindSplits(const std::string& path, const std::string& test_path,
                                        const DataContext& context, v1::DataSummary& found) {
  ASSIGN_OR_RETURN(const Path root, context.ResolveForShard(path));
  ASSIGN_OR_RETURN(std::vector<Path> folders, ListFolders(root, context));
  // Of two folders for one split, the one with the shorter name is taken, and the other is noted.
  std::map<DataSplit, Path> named;
  for (const Path& folder : folders) named.emplace(SplitCalled(folder.filename().string()), folder);
  const Path tested =
      named[named.contains(DataSplit::kTest) ? DataSplit::kTest : DataSplit::kValidation];
  SplitFolders splits{root, {}};
  // "train" may be a class, among buses and boats.
  if (named.contains(DataSplit::kTrain) && (!tested.empty() || folders.size() == 1))
    splits = {named[DataSplit::kTrain], tested};
  if (!test_path.empty()) {
    ASSIGN_OR_RETURN(splits.test, context.ResolveForShard(test_path));
  }
  if (splits.train == root) return splits;
  std::erase_if(
      folders, [&](const Path& folder) { return folder == splits.train || folder == splits.test; });
  if (!folders.empty())
    found.add_notes("left out, beside the folders of the training and the test data: " +
                    NamesOf(folders));
  return splits;
}

}  // namespace regatta
