// Where a script lies, and where what it writes goes.
#pragma once

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "engine/hub/session.h"

namespace regatta {

struct ScriptPlace {
  // Or "recipe:NAME", for the module regatta.recipes.NAME.
  Path script;
  Path working_folder;
};

// Of the session's job. A script that travels is fetched with its files.
absl::StatusOr<ScriptPlace> PlaceScript(HubSession& session);

// The script's `run.out_dir`. It outlasts the job, unless its files have joined the results.
Path OutputFolder(const HubSession& session);

// Makes that folder, before a script starts. Whatever it holds then counts as not sent.
absl::Status PrepareOutputFolder(const HubSession& session);

// Commits a Finish task. The main script's files go with it, if they may leave the site.
absl::Status CommitOutputs(HubSession& session);

}  // namespace regatta
