// Where a script is, and where its output files go.
#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "engine/hub/session.h"

namespace regatta {

struct ScriptPlace {
  // A path, or "recipe:NAME" for the module regatta.recipes.NAME.
  Path script;
  Path working_folder;
};

// Finds the script of the session's job. A script that came with the job is fetched with its files.
absl::StatusOr<ScriptPlace> PlaceScript(HubSession& session);

// The script's `run.out_dir`. The folder outlasts the job, unless its files have joined the
// results.
Path OutputFolder(const HubSession& session);

// Makes the output folder, before a script starts. Whatever the folder holds then counts as not
// sent.
absl::Status PrepareOutputFolder(const HubSession& session);

// Commits a Finish task. The main script's output files are sent too, if they may leave the site.
absl::Status CommitOutputs(HubSession& session);

}  // namespace regatta
