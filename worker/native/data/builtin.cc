#include "worker/native/data/builtin.h"

#include <functional>
#include <iostream>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/data/fetch.h"
#include "worker/native/data/idx.h"

namespace regatta {
namespace {

using Files = std::array<IdxFile, 4>;

BuiltinSource Mnist() {
  return {.name = "mnist",
          .sha256 = {"ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
                     "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
                     "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
                     "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"},
          .debian_package = "",
          .debian_folder = "",
          // The authors' own site no longer serves it.
          .urls = {"https://storage.googleapis.com/cvdf-datasets/mnist",
                   "https://ossci-datasets.s3.amazonaws.com/mnist"}};
}

BuiltinSource FashionMnist() {
  return {.name = "fashion_mnist",
          .sha256 = {"c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
                     "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
                     "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
                     "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"},
          .debian_package = "dataset-fashion-mnist",
          .debian_folder = "usr/share/datasets/fashion-mnist",
          .urls = {
              "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
              "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"}};
}

std::string_view AsText(const std::vector<uint8_t>& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// NotFound if a file is not there; another error if it is not the right one.
absl::StatusOr<Files> ReadChecked(const BuiltinSource& source, const Path& folder) {
  Files files;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::optional<Path> path = FindIdxFile(folder, kIdxNames[i]);
    if (!path) return absl::NotFoundError("there is no " + (folder / kIdxNames[i]).string());
    ASSIGN_OR_RETURN(files[i], ReadIdxFile(*path));
    if (Sha256().Add(AsText(files[i].header)).Add(AsText(files[i].values)).Finish() !=
        source.sha256[i]) {
      return absl::DataLossError(
          absl::StrCat(path->string(), " fails its checksum: it is not ", source.name, "'s."));
    }
  }
  return files;
}

absl::StatusOr<Files> FromUrl(const BuiltinSource& source, const std::string& url,
                              const Path& scratch) {
  for (const std::string_view name : kIdxNames) {
    const std::string file = absl::StrCat(name, ".gz");
    RETURN_IF_ERROR(Prefixed(file, Download(absl::StrCat(url, "/", file), scratch / file)));
  }
  return ReadChecked(source, scratch);
}

absl::StatusOr<Files> FromDebian(const BuiltinSource& source, const Path& scratch) {
  absl::StatusOr<Files> installed = ReadChecked(source, "/" / source.debian_folder);
  if (installed.ok()) return installed;
  RETURN_IF_ERROR(UnpackDebianPackage(source.debian_package, scratch));
  return ReadChecked(source, scratch / "root" / source.debian_folder);
}

// The URL without any password that it holds.
std::string Shown(const std::string& url) {
  const size_t host = url.find("://") + 3;
  const size_t at = url.substr(0, url.find('/', host)).rfind('@');
  return at == std::string::npos ? url : url.substr(0, host) + url.substr(at + 1);
}

absl::StatusOr<Files> Fetch(const BuiltinSource& source, const DataContext& context,
                            const Path& scratch) {
  // An empty URL stands for Debian.
  std::vector<std::string> urls = source.urls;
  if (!source.debian_package.empty()) urls.insert(urls.begin(), "");
  if (!context.mirror.empty())
    urls = {absl::StrCat(absl::StripSuffix(context.mirror, "/"), "/", source.name)};
  std::vector<std::string> failures;
  for (const std::string& url : urls) {
    const std::string place = url.empty() ? "Debian's " + source.debian_package : Shown(url);
    std::cerr << "getting " << source.name << " from " << place << '\n';
    Discard(scratch);
    RETURN_IF_ERROR(MakeFolders(scratch));
    absl::StatusOr<Files> files =
        url.empty() ? FromDebian(source, scratch) : FromUrl(source, url, scratch);
    if (files.ok()) return files;
    failures.push_back(absl::StrCat(place, ": ", files.status().message()));
  }
  return absl::UnavailableError(absl::StrCat(
      "cannot get ", source.name, ". Put its four files in ",
      context.data_dir.empty() ? source.name + " within a --data-dir"
                               : (context.data_dir / source.name).string(),
      ", or set --data-mirror (REGATTA_DATA_MIRROR). Tried ", absl::StrJoin(failures, "; ")));
}

absl::StatusOr<Files> FromCache(const BuiltinSource& source, const DataContext& context) {
  const Path folder = std::filesystem::absolute(context.cache_dir) / source.name;
  if (absl::StatusOr<Files> cached = ReadChecked(source, folder); cached.ok()) return cached;
  RETURN_IF_ERROR(MakeFolders(folder));
  ASSIGN_OR_RETURN(const File lock, File::OpenLocked(folder / "lock", /*wait=*/true));
  if (absl::StatusOr<Files> cached = ReadChecked(source, folder); cached.ok()) return cached;
  const ScratchPath scratch(folder / "scratch");
  ASSIGN_OR_RETURN(Files files, Fetch(source, context, scratch.path()));
  // The files are cached uncompressed, as they then load ten times as fast.
  for (size_t i = 0; i < files.size(); ++i) {
    ASSIGN_OR_RETURN(File fresh, File::Create(scratch.path() / "fresh"));
    RETURN_IF_ERROR(fresh.WriteAt(0, AsText(files[i].header)));
    RETURN_IF_ERROR(fresh.WriteAt(files[i].header.size(), AsText(files[i].values)));
    RETURN_IF_ERROR(Rename(fresh.path(), folder / kIdxNames[i]));
  }
  return files;
}

}  // namespace

absl::StatusOr<Dataset> LoadSource(const BuiltinSource& source, const DataContext& context) {
  absl::StatusOr<Files> files = context.data_dir.empty()
                                    ? absl::NotFoundError("")
                                    : ReadChecked(source, context.data_dir / source.name);
  if (absl::IsNotFound(files.status())) files = FromCache(source, context);
  RETURN_IF_ERROR(files.status());
  return AssembleIdx(*std::move(files));
}

absl::StatusOr<Dataset> LoadBuiltin(const v1::JobSpec& spec, const DataContext& context) {
  for (const BuiltinSource& source : {Mnist(), FashionMnist()}) {
    if (source.name == spec.data().builtin()) return LoadSource(source, context);
  }
  return absl::UnimplementedError("this worker does not know " + Quoted(spec.data().builtin()) +
                                  ".");
}

}  // namespace regatta
