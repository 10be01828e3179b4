#include "worker/native/huggingface/cache.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/log.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/huggingface/snapshot.h"

namespace regatta {
namespace {

constexpr size_t kMaxIndexBytes = 64 << 20;
constexpr size_t kMaxRepositoryPartBytes = 96;
constexpr const char* kConfig = "config.json";
constexpr const char* kIndex = "model.safetensors.index.json";

// Puts the named file into the snapshot's folder if it can, and says whether it is there.
using Obtain = std::function<absl::StatusOr<bool>(const std::string& name)>;

absl::Status CheckNames(const std::string& repository, const std::string& revision) {
  const auto is_part = [](std::string_view part) {
    return IsPlainName(part) && part.size() <= kMaxRepositoryPartBytes &&
           !absl::StrContains(part, "--") && std::ranges::all_of(part, [](char c) {
             return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
           });
  };
  const std::vector<std::string_view> parts = absl::StrSplit(repository, '/');
  if (parts.size() > 2 || !std::ranges::all_of(parts, is_part)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(repository), R"( is not a repository's name, such as "distilbert/distilgpt2".)"));
  }
  const std::vector<std::string_view> steps = absl::StrSplit(revision, '/');
  if (std::ranges::all_of(steps, IsPlainName)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the revision ", Quoted(revision), " is not a branch, a tag or a commit."));
}

absl::StatusOr<std::set<std::string>> ShardsIn(const Path& index) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(index, kMaxIndexBytes));
  const auto parsed = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto map = parsed.find("weight_map");
  if (map == parsed.end() || !map->is_object() || map->empty()) {
    return absl::NotFoundError(absl::StrCat(kIndex, " lists no weights. Choose another revision."));
  }
  std::set<std::string> shards;
  for (const nlohmann::json& shard : *map) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (!IsPlainName(name)) {
      return absl::NotFoundError(absl::StrCat(
          kIndex, " names ", Quoted(name), ", which is not a file beside it. Use another model."));
    }
    shards.insert(name);
  }
  return shards;
}

// NotFound if the weights are not all there.
absl::Status ObtainWeights(const Path& folder, const Obtain& obtain) {
  // Only a fine-tune's results need these.
  for (const char* name : {"generation_config.json", "chat_template.jinja", "tokenizer.model"})
    RETURN_IF_ERROR(obtain(name).status());
  ASSIGN_OR_RETURN(const bool whole, obtain("model.safetensors"));
  if (whole) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool sharded, obtain(kIndex));
  if (!sharded) {
    return absl::NotFoundError(
        "it has no model.safetensors, and pickled weights such as pytorch_model.bin are not read. "
        "Save the model with transformers' save_pretrained, and use that folder.");
  }
  ASSIGN_OR_RETURN(const std::set<std::string> shards, ShardsIn(folder / kIndex));
  for (const std::string& shard : shards) {
    ASSIGN_OR_RETURN(const bool there, obtain(shard));
    if (there) continue;
    return absl::NotFoundError(absl::StrCat("it lacks ", Quoted(shard), ", which ", kIndex,
                                            " names. Choose another revision."));
  }
  return absl::OkStatus();
}

// The vocabulary comes last, so that a download cut short never passes for a whole tokenizer.
absl::StatusOr<bool> ObtainTokenizer(const Obtain& obtain) {
  for (const char* name :
       {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}) {
    RETURN_IF_ERROR(obtain(name).status());
  }
  ASSIGN_OR_RETURN(const bool whole, obtain("tokenizer.json"));
  if (whole) return true;
  ASSIGN_OR_RETURN(const bool vocabulary, obtain("vocab.json"));
  return vocabulary ? obtain("merges.txt") : false;
}

absl::StatusOr<Path> FromHub(const Remote& remote, const PretrainedCache& cache,
                             const std::string& revision, Wanted wanted,
                             const std::function<void()>& tick) {
  std::string commit = revision;
  if (!IsCommit(revision) || !Exists(cache.FolderOf(commit) / kConfig)) {
    ASSIGN_OR_RETURN(const RemoteFile config, remote.Describe(revision, kConfig));
    if (config.etag.empty()) {
      return absl::NotFoundError(absl::StrCat("the hub has no ", kConfig, " for it at revision ",
                                              Quoted(revision),
                                              ". Check both names, and that it is a model."));
    }
    RETURN_IF_ERROR(cache.Add(config, remote, tick));
    commit = config.commit;
  }
  const Obtain obtain = [&](const std::string& name) -> absl::StatusOr<bool> {
    if (Exists(cache.FolderOf(commit) / name)) return true;
    if (cache.KnownAbsent(commit, name)) return false;
    ASSIGN_OR_RETURN(const RemoteFile file, remote.Describe(commit, name));
    if (file.surely_absent) cache.NoteAbsent(commit, name);
    if (file.etag.empty()) return false;
    RETURN_IF_ERROR(cache.Add(file, remote, tick));
    return true;
  };
  RETURN_IF_ERROR(ObtainTokenizer(obtain).status());
  if (wanted == Wanted::kEverything) RETURN_IF_ERROR(ObtainWeights(cache.FolderOf(commit), obtain));
  // The commit is noted only now, so that until this point the last whole copy is the one to fall
  // back on.
  cache.NoteCommit(revision, commit);
  return cache.FolderOf(commit);
}

std::optional<Path> FromCache(const PretrainedCache& cache, const std::string& revision,
                              Wanted wanted) {
  const std::optional<std::string> commit = cache.CommitOf(revision);
  if (!commit) return std::nullopt;
  Path folder = cache.FolderOf(*commit);
  const Obtain obtain = [&](const std::string& name) { return Exists(folder / name); };
  // Weights without a tokenizer are enough to train on token files.
  const bool enough = wanted == Wanted::kEverything ? ObtainWeights(folder, obtain).ok()
                                                    : ObtainTokenizer(obtain).value_or(false);
  if (!enough || !Exists(folder / kConfig)) return std::nullopt;
  return folder;
}

// Checks that the hub gives the repository to anybody. `settings` has no token. `note` is the file
// that remembers that the repository is public.
absl::Status CheckPublic(HubSettings settings, const std::string& repository,
                         const std::string& revision, const Path& note,
                         const std::function<void()>& tick) {
  absl::Status answer = absl::FailedPreconditionError(
      settings.offline_by + " is set, so the hub cannot say that it is public.");
  if (settings.offline_by.empty()) {
    settings.retry = !Exists(note);
    const absl::StatusOr<RemoteFile> config =
        Remote(settings, repository, tick).Describe(revision, kConfig);
    answer = config.status();
    if (config.ok() && config->etag.empty()) {
      answer = absl::FailedPreconditionError(
          absl::StrCat("the hub has no ", kConfig, " for it at revision ", Quoted(revision),
                       ". Check both names, and that it is a model."));
    }
    if (absl::IsFailedPrecondition(answer)) Discard(note);
  }
  if (answer.ok() && MakeFolders(note.parent_path()).ok())
    WriteWholeFile(note, repository).IgnoreError();
  if (answer.ok() || Exists(note)) return absl::OkStatus();
  return {answer.code(), absl::StrCat(answer.message(),
                                      " A worker uses its own login, and models that only its "
                                      "cache has, only with --lend-hub-login.")};
}

absl::StatusOr<Path> Fetch(const std::string& repository, const std::string& revision,
                           Wanted wanted, const std::function<void()>& tick,
                           const Path& public_list) {
  HubSettings settings = ReadHubSettings();
  if (!public_list.empty()) {
    settings.token.clear();
    const Path note =
        public_list / Sha256Hex(absl::StrCat(settings.endpoint, " ", repository, " ", revision));
    RETURN_IF_ERROR(CheckPublic(settings, repository, revision, note, tick));
  }
  const PretrainedCache cache(settings.cache, repository);
  if (!settings.offline_by.empty()) {
    if (std::optional<Path> copy = FromCache(cache, revision, wanted)) return *std::move(copy);
    return absl::FailedPreconditionError(absl::StrCat(
        settings.offline_by, " is set, and ", Printable(settings.cache.string()),
        " has no whole copy of revision ", Quoted(revision), ". Unset it, or fill that cache."));
  }
  settings.retry = !FromCache(cache, revision, wanted).has_value();
  absl::StatusOr<Path> fetched =
      FromHub(Remote(settings, repository, tick), cache, revision, wanted, tick);
  const absl::Status& status = fetched.status();
  if (absl::IsNotFound(status)) return absl::FailedPreconditionError(status.message());
  if (!absl::IsUnavailable(status) && !absl::IsFailedPrecondition(status)) return fetched;
  std::optional<Path> copy = FromCache(cache, revision, wanted);
  if (!copy) return fetched;
  LogWarning("using the cached commit ", copy->filename().string(), " of ", repository, ": ",
             status.message());
  return *std::move(copy);
}

}  // namespace

absl::StatusOr<Path> FetchFromHub(const std::string& repository, const std::string& revision,
                                  Wanted wanted, const std::function<void()>& tick,
                                  const Path& public_list) {
  const std::string named = revision.empty() ? "main" : revision;
  RETURN_IF_ERROR(CheckNames(repository, named));
  absl::StatusOr<Path> folder = Fetch(repository, named, wanted, tick, public_list);
  RETURN_IF_ERROR(Prefixed(repository, folder.status()));
  return folder;
}

}  // namespace regatta
