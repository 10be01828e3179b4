// Opens a launch's checkpoints/ folder, of whichever format.
//
// In format 1 there was no catalog. Each round-N.record held the checkpoint's progress and its last
// line of metrics, and metrics.jsonl held the lines before.
//
// A migration builds the catalog from those, rewrites the records, newest first, and removes
// metrics.jsonl. The tensor files stay as they are. The first rewritten record is the point of no
// return. After a kill before it, the folder is still whole in format 1, and the catalog is built
// anew. From then on the catalog is complete, and a release that reads only format 1 refuses it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "storage/catalog.h"

namespace regatta {

// The catalog of `folder`, which the caller has to itself. It makes one for a new folder, and
// migrates one of format 1. InvalidArgument if a newer Regatta wrote the folder.
absl::StatusOr<std::unique_ptr<Catalog>> OpenLaunchCatalog(const Path& folder);

}  // namespace regatta
