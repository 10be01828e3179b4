#include "common/job/script_files.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/text.h"

namespace regatta {

absl::Status CheckFileLayout(const Layout& layout, std::string_view prefix, uint64_t most_bytes) {
  if (layout.size() > kMaxScriptFiles || TotalBytes(layout) > most_bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("there are ", Counted(layout.size(), "file"), " of ",
                     FormatBytes(TotalBytes(layout)), ", and the limit is ", kMaxScriptFiles,
                     " files of ", FormatBytes(most_bytes), " together."));
  }
  std::set<std::string_view> names;
  for (const TensorInfo& file : layout) names.insert(file.name);
  for (const TensorInfo& file : layout) {
    const std::string_view name = file.name;
    bool plain = name.starts_with(prefix) && file.dtype == DType::kU8 && file.shape.size() == 1 &&
                 Printable(name, name.size()) == name;
    for (size_t end = 0; const std::string_view part : absl::StrSplit(name, '/')) {
      end += part.size();
      const bool in_a_file = end < name.size() && names.contains(name.substr(0, end));
      plain = plain && !part.empty() && part != "." && part != ".." && !in_a_file;
      ++end;
    }
    if (!plain) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quoted(name), " is not a file with a plain path below ", prefix, ". Rename it."));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Layout> ListOutputs(const Path& folder) {
  namespace fs = std::filesystem;
  Layout files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code dangling;
    const std::string name = entry->path().lexically_relative(folder);
    if (entry->is_directory(dangling) && !entry->is_symlink(dangling)) continue;
    if (!entry->is_regular_file(dangling)) {
      return absl::FailedPreconditionError(
          "run.out_dir has " + Quoted(name) +
          ", which is no file. Write only files and folders there.");
    }
    files.push_back({std::string(kOutputPrefix) + name,
                     DType::kU8,
                     {entry->file_size(dangling)},
                     v1::TENSOR_ROLE_FROZEN});
  }
  if (error && Exists(folder)) return FileError(error.value(), "read", folder);
  std::ranges::sort(files, {}, &TensorInfo::name);
  return files;
}

}  // namespace regatta
