#include "worker/daemon/site_flags.h"

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "engine/site/policy.h"
#include "worker/native/huggingface/settings.h"

namespace regatta {
namespace {

constexpr uint32_t kDefaultMinRows = 10;

Path Canonical(const Path& path) {
  std::error_code ignored;
  Path full = std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
  return full.has_filename() ? full : full.parent_path();
}

absl::StatusOr<v1::SitePolicy> LoadPolicy(const std::vector<std::string>& files) {
  if (files.size() > 1) return absl::InvalidArgumentError("--policy: give it only once.");
  const absl::StatusOr<std::string> bytes = ReadWholeFile(files[0], kMaxPolicyBytes);
  if (!bytes.ok())
    return Prefixed("--policy", absl::InvalidArgumentError(bytes.status().message()));
  absl::StatusOr<v1::SitePolicy> policy = ParsePolicy(*bytes);
  if (!policy.ok()) return Prefixed("--policy " + files[0], policy.status());
  return policy;
}

// Jobs give their paths relative to the data folder, so each absolute path of the policy is added
// in that relative form too.
absl::Status PlacePaths(internal::TrainerConfig& config) {
  const Path folder = Canonical(config.data_dir());
  v1::SitePolicy& policy = *config.mutable_policy();
  for (const Path& path : std::vector<Path>(policy.paths().begin(), policy.paths().end())) {
    if (!Exists(folder / path))
      LogWarning("--policy: paths: ", (folder / path).string(), " does not exist yet");
    if (path.is_relative()) continue;
    // The path's last part is not resolved, as it may be a link that leads out of the folder.
    const Path place = Canonical(path.parent_path()) / path.filename();
    if (!config.data_dir().empty() && LiesWithin(place, folder)) {
      policy.add_paths(place.lexically_relative(folder));
    } else if (!config.allow_any_path()) {
      return absl::InvalidArgumentError(
          "--policy: paths: " + Quoted(path.string()) +
          " is not in --data-dir, so no job could read it. Correct either.");
    }
  }
  return absl::OkStatus();
}

}  // namespace

void SiteFlags::AddTo(Command& command) {
  command
      .AddSetting("--data-dir", &data_dir,
                  "The folder that jobs may read, and where their paths start (default: none)")
      .AddSetting("--policy", &policy, "A file with the rules for which jobs this site takes")
      .AddSetting("--allow-any-path", &allow_any_path, "Let data paths leave --data-dir")
      .AddSetting("--allow-torchscript", &allow_torchscript,
                  "Run the code of jobs' TorchScript modules")
      .AddSetting("--lend-hub-login", &lend_hub_login,
                  "Let jobs use your Hugging Face token, and every model in your cache")
      .AddSetting("--min-rows", &min_rows,
                  "The fewest rows that anything a job learns may be about (default: 10). With 0, "
                  "messages may also quote the data");
}

absl::Status SiteFlags::ApplyTo(const std::vector<std::string>& own_folders,
                                internal::TrainerConfig& config) const {
  config.set_data_dir(data_dir.empty() && allow_any_path ? "." : data_dir);
  config.set_allow_any_path(allow_any_path);
  config.set_allow_torchscript(allow_torchscript);
  config.set_public_models_only(!lend_hub_login);
  if (policy.empty()) {
    config.clear_log_path();
  } else {
    ASSIGN_OR_RETURN(*config.mutable_policy(), LoadPolicy(policy));
    RETURN_IF_ERROR(PlacePaths(config));
    RETURN_IF_ERROR(MakePrivateFolders(Path(config.log_path()).parent_path()));
  }
  const v1::SitePolicy& rules = config.policy();
  // With a --min-rows of 0, messages and a script's output could quote the data.
  const uint32_t least = rules.has_privacy() ? 1 : 0;
  config.set_min_rows(std::max(
      {min_rows.value_or(rules.has_min_rows() ? 0 : kDefaultMinRows), rules.min_rows(), least}));

  const HubSettings hub = ReadHubSettings();
  // The paths that no job may read. /proc is one, as it shows this process's environment and open
  // files.
  std::vector<Path> secrets = {config.tls_key(),
                               config.tls_cert(),
                               config.token_file(),
                               config.snapshot_path(),
                               config.private_dir(),
                               config.outputs_dir(),
                               config.log_path(),
                               config.ledger_path(),
                               hub.token_file,
                               hub.token_file.parent_path() / "stored_tokens",
                               "/proc"};
  secrets.insert(secrets.end(), policy.begin(), policy.end());
  std::vector<Path> folders(own_folders.begin(), own_folders.end());
  if (!lend_hub_login)
    folders.insert(folders.end(), {hub.cache, Path(config.cache_dir()) / "weights"});
  // By default, other workers and a coordinator keep their state in this folder.
  folders.push_back(UserFolder("XDG_STATE_HOME", ".local/state"));
  for (const Path& folder : folders) {
    // A folder that holds the data folder cannot be secret as a whole. Within it, only the files
    // listed above stay secret.
    if (folder.empty() || config.data_dir().empty()) continue;
    if (!LiesWithin(Canonical(config.data_dir()), Canonical(folder))) secrets.push_back(folder);
  }
  for (const Path& secret : secrets) {
    if (!secret.empty()) config.add_secret_paths(Canonical(secret));
  }
  return absl::OkStatus();
}

}  // namespace regatta
