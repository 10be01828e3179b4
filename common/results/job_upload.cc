#include "common/results/job_upload.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/script_files.h"
#include "common/job/traits.h"
#include "common/results/manifest.h"
#include "common/results/module_file.h"

namespace regatta {
namespace {

// From a path below the job file's folder to the file's size.
using FileSizes = std::map<std::string, uint64_t>;

bool IsLeftBehind(const std::string& name) {
  return name.starts_with('.') || name == "__pycache__" || name.ends_with(".pyc");
}

// A Flower app's folder often has data, results and an environment beside its code.
bool IsPartOfApp(const Path& path) {
  if (std::error_code absent; std::filesystem::is_directory(path, absent))
    return !Exists(path / "pyvenv.cfg") && !Exists(path / kManifestFile);
  constexpr std::array kKinds = {".py", ".toml", ".md", ".yaml", ".yml", ".json"};
  return std::ranges::count(kKinds, path.extension()) > 0;
}

absl::Status ListJobFiles(const Path& folder, const Path& name, FileSizes& sizes,
                          bool (*wanted)(const Path&) = nullptr) {
  const Path path = folder / name;
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) {
    for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
         entry.increment(error)) {
      const Path own = entry->path().filename();
      if (IsLeftBehind(own) || (wanted != nullptr && !wanted(entry->path()))) continue;
      RETURN_IF_ERROR(ListJobFiles(folder, (name / own).lexically_normal(), sizes, wanted));
    }
  } else if (!error) {
    sizes[name] = std::filesystem::file_size(path, error);
  }
  if (error) return FileError(error.value(), "read", path);
  if (sizes.size() <= kMaxScriptFiles) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("there are more than the limit of ", kMaxScriptFiles, " files."));
}

// The file that the job's code starts from, below the job file's folder. Empty if none travels.
std::string EntryOf(const v1::Model& model) {
  return model.has_flower() ? (Path(model.flower().app()) / "pyproject.toml").lexically_normal()
                            : Path(model.script().path());
}

std::string EntryField(const v1::Model& model) {
  return model.has_flower() ? "model.flower.app" : "model.script.path";
}

std::string FilesField(const v1::Model& model) {
  return absl::StrCat("model.", KindOf(model), ".files");
}

absl::StatusOr<UploadedFiles> ReadScriptFiles(const v1::Model& model, const Path& folder) {
  const Path entry = folder / EntryOf(model);
  if (std::error_code absent; !std::filesystem::is_regular_file(entry, absent)) {
    return absl::InvalidArgumentError(absl::StrCat(EntryField(model), ": there is no file ",
                                                   entry.string(),
                                                   ". The path starts at the job file's folder."));
  }
  FileSizes sizes;
  RETURN_IF_ERROR(Prefixed(EntryField(model),
                           model.has_flower()
                               ? ListJobFiles(folder, model.flower().app(), sizes, IsPartOfApp)
                               : ListJobFiles(folder, EntryOf(model), sizes)));
  for (const std::string& name :
       model.has_flower() ? model.flower().files() : model.script().files())
    RETURN_IF_ERROR(Prefixed(FilesField(model), ListJobFiles(folder, name, sizes)));
  UploadedFiles files;
  for (const auto& [name, size] : sizes)
    files.layout.push_back(
        {absl::StrCat(kScriptFilePrefix, name), DType::kU8, {size}, v1::TENSOR_ROLE_FROZEN});
  absl::Status fit = CheckFileLayout(files.layout, kScriptFilePrefix, kMaxScriptFileBytes);
  if (!fit.ok() && TotalBytes(files.layout) > kMaxScriptFileBytes)
    fit = absl::InvalidArgumentError(
        absl::StrCat(fit.message(), " Keep data in the workers' --data-dir."));
  fit.Update(CheckLayout(files.layout));
  RETURN_IF_ERROR(Prefixed(FilesField(model), fit));
  for (TensorInfo& file : files.layout) {
    ASSIGN_OR_RETURN(
        files.contents.emplace_back(),
        ReadWholeFile(folder / file.name.substr(kScriptFilePrefix.size()), kMaxScriptFileBytes));
    file.shape = {files.contents.back().size()};
  }
  return files;
}

absl::StatusOr<UploadedFiles> ReadModuleFile(const Path& path) {
  UploadedFiles files;
  ASSIGN_OR_RETURN(files.contents.emplace_back(), ReadModule(path));
  files.layout = ModuleLayout(files.contents[0].size());
  return files;
}

}  // namespace

absl::StatusOr<UploadedFiles> ReadJobFiles(const v1::JobSpec& job, const Path& folder) {
  if (!HasJobFiles(job)) return UploadedFiles();
  if (job.model().has_torchscript()) return ReadModuleFile(folder / UploadOf(job));
  absl::StatusOr<UploadedFiles> read = ReadScriptFiles(job.model(), folder);
  return read.ok() ? std::move(read)
                   : absl::InvalidArgumentError(Printable(read.status().message()));
}

bool HasJobFiles(const v1::JobSpec& job) {
  return job.model().has_torchscript() || !EntryOf(job.model()).empty();
}

bool IsJobFile(const v1::JobSpec& job, const TensorInfo& tensor) {
  return job.model().has_torchscript() ||
         (HasJobFiles(job) && tensor.name.starts_with(kScriptFilePrefix));
}

std::string DigestOfCode(const v1::JobSpec& job, const Layout& files,
                         const std::vector<std::string>& contents) {
  std::map<std::string_view, std::string_view> by_name;
  for (size_t i = 0; i < files.size(); ++i) by_name[files[i].name] = contents[i];
  Sha256 digest;
  // Each part has its length first, so that no two lists of parts give the same bytes.
  const auto add = [&](std::string_view part) {
    digest.Add(absl::StrCat(part.size(), ":")).Add(part);
  };
  add(KindOf(job.model()));
  add(EntryOf(job.model()));
  for (const auto& [name, bytes] : by_name) {
    add(name);
    add(bytes);
  }
  return "sha256:" + digest.Finish();
}

absl::Status CheckJobUpload(const v1::JobSpec& job, const Layout& layout) {
  const auto first =
      std::ranges::find_if(layout, [&](const TensorInfo& t) { return IsJobFile(job, t); });
  const Layout files(first, layout.end());
  const v1::Model& model = job.model();
  if ((first != layout.begin()) != (model.has_init_from() && !StartsFromJob(job)) ||
      (model.has_torchscript() && files.empty())) {
    return absl::InvalidArgumentError(
        "init_layout must come together with model.init_from or model.torchscript, and beside "
        "their tensors may hold only a script's files.");
  }
  if (model.has_torchscript()) return CheckModuleLayout(files);
  if (!HasJobFiles(job)) return absl::OkStatus();
  RETURN_IF_ERROR(
      Prefixed(FilesField(model), CheckFileLayout(files, kScriptFilePrefix, kMaxScriptFileBytes)));
  const std::string script = absl::StrCat(kScriptFilePrefix, EntryOf(model));
  if (std::ranges::count(files, script, &TensorInfo::name) > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(EntryField(model) + ": init_layout lacks the script, " +
                                    Quoted(script) + ".");
}

}  // namespace regatta
