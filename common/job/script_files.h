// The files that travel to and from a script, each as one U8 tensor whose name holds its path.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/tensor/layout.h"

namespace regatta {

inline constexpr size_t kMaxScriptFiles = 10000;
// The size limits for all the files that come with a job, and for all that its script writes for
// the results.
inline constexpr uint64_t kMaxScriptFileBytes = uint64_t{256} << 20;
inline constexpr uint64_t kMaxOutputBytes = uint64_t{64} << 30;

// InvalidArgument unless every tensor is a file whose name is `prefix` and then a plain relative
// path, none lies within another, and all together are within the limits. So they can be written
// below any folder.
absl::Status CheckFileLayout(const Layout& layout, std::string_view prefix, uint64_t most_bytes);

// What a script wrote in `folder`, its `run.out_dir`, in the order of the names. A link to a file
// counts as that file. FailedPrecondition if anything there is neither a file nor a folder.
absl::StatusOr<Layout> ListOutputs(const Path& folder);

}  // namespace regatta
