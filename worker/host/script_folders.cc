#include "worker/host/script_folders.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/script_files.h"
#include "common/job/traits.h"
#include "engine/hub/tensors.h"
#include "worker/daemon/job_files.h"
#include "worker/daemon/privacy.h"

namespace regatta {
namespace {

absl::Status UnpackFiles(HubSession& session, const Path& folder) {
  ASSIGN_OR_RETURN(const HostTensors files, session.FetchFiles());
  RETURN_IF_ERROR(CheckFileLayout(files.layout, kScriptFilePrefix, kMaxScriptFileBytes));
  for (size_t i = 0; i < files.layout.size(); ++i) {
    const Path path = folder / files.layout[i].name.substr(kScriptFilePrefix.size());
    RETURN_IF_ERROR(MakePrivateFolders(path.parent_path()));
    RETURN_IF_ERROR(WriteWholeFile(path, files.values[i]));
  }
  return absl::OkStatus();
}

absl::StatusOr<Layout> OutputsToSend(const Path& folder) {
  ASSIGN_OR_RETURN(Layout files, ListOutputs(folder));
  const absl::Status fit = CheckFileLayout(files, kOutputPrefix, kMaxOutputBytes);
  if (fit.ok()) return files;
  return absl::FailedPreconditionError(Prefixed("run.out_dir", fit).message());
}

}  // namespace

absl::StatusOr<ScriptPlace> PlaceScript(HubSession& session) {
  const internal::TrainerConfig& config = session.daemon().config();
  const v1::Model::Script& script = session.job().model().script();
  const auto own = config.scripts().find(script.name());
  if (script.has_name() && own != config.scripts().end())
    return ScriptPlace{own->second, Path(own->second).parent_path()};
  // The coordinator assigns jobs by the workers' capabilities, but the site has the last word.
  if (script.has_name() || !config.allow_scripts())
    return absl::FailedPreconditionError(
        "it runs this script only with --allow-scripts or --script.");
  const v1::Model& model = session.job().model();
  Path folder = config.script_dir();
  if (folder.empty()) {
    folder = std::filesystem::absolute(session.private_folder()) / "files";
    RETURN_IF_ERROR(model.has_huggingface() ? MakePrivateFolders(folder)
                                            : UnpackFiles(session, folder));
  }
  if (model.has_script()) return ScriptPlace{(folder / script.path()).lexically_normal(), folder};
  return ScriptPlace{absl::StrCat("recipe:", KindOf(model)), folder / model.flower().app()};
}

Path OutputFolder(const HubSession& session) {
  return std::filesystem::absolute(session.daemon().config().outputs_dir()) /
         session.assignment().job_id();
}

absl::Status PrepareOutputFolder(const HubSession& session) {
  Discard(session.private_folder() / kOutputsSentMarker);
  return MakePrivateFolders(OutputFolder(session));
}

absl::Status CommitOutputs(HubSession& session) {
  const internal::TrainerConfig& config = session.daemon().config();
  const Path folder = OutputFolder(session);
  // `coordinator run` takes the files from the folder, which its workers may share.
  const bool collected = config.has_caller() || !config.script_dir().empty();
  const bool stays = IsLocal(session.job()) || KeepsOutput(session.job(), config);
  const bool delivers = !collected && !stays && session.task().finish().main();
  Layout files;
  if (delivers) {
    ASSIGN_OR_RETURN(files, OutputsToSend(folder));
  }
  if (!files.empty()) {
    // The daemon asks for the release of each job that has a private folder.
    RETURN_IF_ERROR(MakePrivateFolders(session.private_folder()));
    RETURN_IF_ERROR(WriteWholeFile(session.private_folder() / kOutputsSentMarker, ""));
  } else if (std::error_code kept;
             !collected && !std::filesystem::remove(folder, kept) && !delivers) {
    session.daemon().Note({stays ? "the script's files stay at the site"
                                 : "this was not the main script at the end, so its files stay in "
                                   "this worker's --state-dir"});
  }
  // This commit may end the job and close its log, so the output is sent first.
  session.daemon().FlushOutput();
  session.Enter("sending");
  const auto read = [&](size_t file, uint64_t offset,
                        std::span<char> out) -> absl::StatusOr<uint32_t> {
    ASSIGN_OR_RETURN(const File opened,
                     File::OpenToRead(folder / files[file].name.substr(kOutputPrefix.size())));
    RETURN_IF_ERROR(opened.ReadAt(offset, out));
    return Crc32({out.data(), out.size()});
  };
  return session.Commit({}, files, read);
}

}  // namespace regatta
