#include "common/results/manifest.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/job/job_file.h"
#include "common/job/plan.h"
#include "common/json/document.h"
#include "common/results/results.h"
#include "common/tensor/dtype.h"

namespace regatta {
namespace {

constexpr int kManifestFormat = 1;
constexpr size_t kMaxManifestBytes = 64 << 20;

Json ReadJson(const Path& path) {
  return ParseDocument(ReadWholeFile(path, kMaxManifestBytes).value_or("")).value_or(Json());
}

absl::StatusOr<std::string> SignatureOf(const Path& path) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(std::filesystem::symlink_status(path, absent)))
    return absl::NotFoundError(path.string() + " is not a file");
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const uint64_t bytes, file.Size());
  uint32_t crc = 0;
  std::string piece;
  for (uint64_t offset = 0; offset < bytes; offset += piece.size()) {
    piece.resize(std::min<uint64_t>(1 << 20, bytes - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, piece));
    crc = Crc32(piece, crc);
  }
  return absl::StrFormat("%d:%08x", bytes, crc);
}

Manifest OfFormat1Results(const Path& folder) {
  Manifest manifest;
  const Json summary = ReadJson(folder / kSummaryFile);
  for (const char* key : {"id", "state", "generation", "total_rounds", "checkpoint_round"}) {
    if (!summary.contains(key)) return manifest;
  }
  std::vector<Path> names = {kSummaryFile};
  // A job that had not succeeded wrote only its summary, perhaps beside the user's own job file.
  if (const absl::StatusOr<v1::JobSpec> job = LoadJobFile(folder / kJobFile, {});
      job.ok() && Exists(folder / kMetricsFile) && summary["id"].is_string()) {
    names = ResultNames(*job);
    // Format 1 had none of these, so they are the user's.
    for (const std::string& later : InheritedFiles())
      std::erase_if(names, [&](const Path& name) { return name.filename() == later; });
    for (const Path& worker : EntriesOf(Plan(*job).personalized() ? folder / kPrivateFolder : "")) {
      for (const char* name : kModelFiles)
        names.push_back(kPrivateFolder / worker.filename() / name);
    }
    manifest.claimed_by = manifest.results_of = "job:" + summary["id"].get<std::string>();
  }
  for (const Path& name : names) manifest.Add(folder, name).IgnoreError();
  return manifest;
}

}  // namespace

absl::StatusOr<Manifest> Manifest::Read(const Path& folder) try {
  if (!Exists(folder / kManifestFile)) return OfFormat1Results(folder);
  const Json json = ReadJson(folder / kManifestFile);
  if (json.at("format") != kManifestFormat)
    return absl::InvalidArgumentError("--out: a newer Regatta wrote " + folder.string() + ".");
  Manifest manifest{json.at("claimed_by"), json.at("results_of"), json.at("data"), {}};
  for (const auto& [name, signatures] : json.at("files").items()) {
    if (!LiesWithin((Path("/out") / name).lexically_normal(), "/out")) continue;
    for (const Json& signature : signatures) manifest.files.emplace(name, signature);
  }
  return manifest;
} catch (const Json::exception&) {
  return absl::InvalidArgumentError("--out: " + (folder / kManifestFile).string() +
                                    " is damaged, or is not Regatta's. Choose another folder.");
}

absl::Status Manifest::Write(const Path& folder) const {
  if (claimed_by.empty() && files.empty()) {
    Discard(folder / kManifestFile);
    return absl::OkStatus();
  }
  Json json = {{"format", kManifestFormat},
               {"claimed_by", claimed_by},
               {"results_of", results_of},
               {"data", data},
               {"files", Json::object()}};
  for (const auto& [name, signature] : files) json["files"][name].push_back(signature);
  const ScratchPath fresh(folder / ".regatta-manifest");
  RETURN_IF_ERROR(WriteWholeFile(fresh.path(), json.dump(2) + "\n"));
  return Publish(fresh.path(), folder / kManifestFile);
}

absl::Status Manifest::Add(const Path& folder, const Path& name) {
  ASSIGN_OR_RETURN(std::string signature, SignatureOf(folder / name));
  files.emplace(name, std::move(signature));
  return absl::OkStatus();
}

bool Manifest::Wrote(const Path& folder, const Path& name) const {
  const auto [first, last] = files.equal_range(name);
  if (first == last) return false;
  const std::string signature = SignatureOf(folder / name).value_or("");
  return std::any_of(first, last, [&](const auto& entry) { return entry.second == signature; });
}

}  // namespace regatta
