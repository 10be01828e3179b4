#include "worker/data/folders.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr int kMaxDepth = 16;

}  // namespace

absl::StatusOr<std::vector<Path>> ListFiles(const Path& folder,
                                            std::span<const std::string_view> extensions,
                                            const DataContext& context) {
  std::vector<Path> files;
  std::error_code error;
  std::filesystem::recursive_directory_iterator next(
      folder, std::filesystem::directory_options::follow_directory_symlink, error);
  for (; !error && next != std::default_sentinel; next.increment(error)) {
    const Path& path = next->path();
    const std::string name = path.filename();
    if (name.starts_with('.') || name == "__MACOSX") {
      next.disable_recursion_pending();
      continue;
    }
    if (next.depth() > kMaxDepth)
      return absl::InvalidArgumentError(path.string() +
                                        " lies too deep. Does a symbolic link lead in a circle?");
    std::error_code broken;
    if (next->is_symlink(broken) || next->is_directory(broken))
      RETURN_IF_ERROR(context.Resolve(path).status());
    if (std::ranges::count(extensions, absl::AsciiStrToLower(path.extension().string())) > 0 &&
        next->is_regular_file(broken))
      files.push_back(path);
    context.tick();
  }
  if (error) return FileError(error.value(), "read the folder", folder);
  std::ranges::sort(files);
  return files;
}

absl::StatusOr<SplitFolders> FindSplits(const std::string& path, const std::string& test_path,
                                        const DataContext& context) {
  ASSIGN_OR_RETURN(const Path root, context.ResolveForShard(path));
  SplitFolders splits{root, {}};
  // "train" may be a class, among buses and boats.
  for (const char* name : {"validation", "valid", "val", "test"}) {
    if (!Exists(root / "train") || !Exists(root / name)) continue;
    ASSIGN_OR_RETURN(splits.train, context.Resolve(root / "train"));
    ASSIGN_OR_RETURN(splits.test, context.Resolve(root / name));
  }
  if (!test_path.empty()) {
    ASSIGN_OR_RETURN(splits.test, context.ResolveForShard(test_path));
  }
  return splits;
}

}  // namespace regatta
