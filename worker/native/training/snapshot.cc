#include "worker/native/training/snapshot.h"

#include <iostream>

#include "common/base/time.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/state.h"

namespace regatta {

Snapshot::Snapshot(Path path, std::string key, State live)
    : live_(std::move(live)), file_(std::move(path), std::move(key), TotalBytes(LayoutOf(live_))) {}

void Snapshot::Restore() {
  std::optional<HostTensors> stored = file_.Load();
  if (!stored || stored->layout != LayoutOf(live_)) return;
  if (LoadState(BundleOf(*std::move(stored)), live_).ok())
    std::cerr << SnapshotFile::kRestored << '\n';
}

void Snapshot::SaveIfDue() {
  if (!file_.Due()) return;
  const Bundle tensors = BundleOf(live_);
  const absl::Status saved = file_.Save(tensors.layout, SourceOf(tensors), MonotonicNow());
  if (!saved.ok()) std::cerr << saved.message() << '\n';
}

}  // namespace regatta
