#include "worker/daemon/job_files.h"

#include "common/base/text.h"
#include "common/results/private_files.h"

namespace regatta {
namespace {

// Further jobs are listed once the first ones have been released.
constexpr size_t kMaxListedJobs = 10000;

}  // namespace

std::string JobFiles::JobOfSnapshot() const { return ReadWholeFile(Label(), 256).value_or(""); }

void JobFiles::SwitchTo(const std::string& job_id) const {
  // A snapshot from a state folder of format 1 has no label. It is kept, and the key within it
  // tells whether it is of use.
  if (const std::string earlier = JobOfSnapshot(); !earlier.empty() && earlier != job_id) {
    for (const Path& path : {snapshot_, Path(snapshot_.string() + ".new"), Label()}) Discard(path);
  }
  // A state folder that cannot be written has no snapshot either.
  if (!job_id.empty() && MakePrivateFolders(folders_).ok())
    WriteWholeFile(Label(), job_id).IgnoreError();
}

std::vector<std::string> JobFiles::List() const {
  std::vector<std::string> ids;
  if (std::string id = JobOfSnapshot(); CheckId(id).ok()) ids.push_back(std::move(id));
  for (const Path& folder : EntriesOf(folders_)) {
    if (ids.size() < kMaxListedJobs && CheckId(folder.filename().string()).ok())
      ids.push_back(folder.filename());
  }
  return ids;
}

void JobFiles::Release(const v1::JobRelease& release) const {
  if (!CheckId(release.job_id()).ok()) return;
  if (JobOfSnapshot() == release.job_id()) SwitchTo("");
  const Path folder = folders_ / release.job_id();
  const bool stored = release.has_outputs_sender() && release.outputs_sender() == incarnation_;
  if (stored && Exists(folder / kOutputsSentMarker)) Discard(outputs_ / release.job_id());
  ApplyRelease(folder, release);
}

}  // namespace regatta
