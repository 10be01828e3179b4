#include "engine/hub/private_folder.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/results/private_files.h"

namespace regatta {

namespace {

// Zero for what a crash has left half written.
uint64_t RoundOf(const Path& file) {
  uint64_t round = 0;
  return absl::SimpleAtoi(absl::StripPrefix(file.extension().string(), ".round-"), &round) ? round
                                                                                           : 0;
}

}  // namespace

absl::Status PrivateFolder::Prepare() const {
  if (Exists(folder_)) return absl::OkStatus();
  const Path parent = std::filesystem::absolute(folder_).parent_path();
  RETURN_IF_ERROR(MakePrivateFolders(folder_));
  RETURN_IF_ERROR(Sync(parent));
  return Sync(parent.parent_path());
}

absl::StatusOr<Path> PrivateFolder::NewScratch() const {
  RETURN_IF_ERROR(Prepare());
  return folder_ / absl::StrFormat("state-new-%x", UniqueNumber());
}

absl::StatusOr<uint32_t> PrivateFolder::Save(const Layout& layout, const ChunkSource& source,
                                             uint64_t round) const {
  ASSIGN_OR_RETURN(Path path, NewScratch());
  const ScratchPath fresh(std::move(path));
  ASSIGN_OR_RETURN(const uint32_t name, WriteTensors(layout, source, fresh.path()));
  RETURN_IF_ERROR(Publish(fresh.path(), folder_ / PrivateStateName(name, round)));
  return name;
}

absl::StatusOr<TensorReader> PrivateFolder::Open(uint32_t name) const {
  for (const Path& path : PrivateStatesIn(folder_)) {
    if (IsPrivateState(path, name)) return TensorReader::OpenStored(path, name);
  }
  return absl::DataLossError(absl::StrFormat("%s has no state-%08x", folder_.string(), name));
}

bool PrivateFolder::IsIntact(uint32_t name) const {
  absl::StatusOr<TensorReader> file = Open(name);
  return file.ok() && file->Verify().ok();
}

void PrivateFolder::KeepOnly(std::span<const uint32_t> names, uint64_t up_to_round) const {
  for (const Path& path : PrivateStatesIn(folder_)) {
    const bool wanted =
        std::ranges::any_of(names, [&](uint32_t name) { return IsPrivateState(path, name); });
    if (!wanted && RoundOf(path) <= up_to_round) Discard(path);
  }
}

}  // namespace regatta
