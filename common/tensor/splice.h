// A list of tensors that is put together from files, without holding any of them in memory.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/tensor/stream.h"
#include "common/tensor/tensor_file.h"

namespace regatta {

// Appends all of a file's tensor to one of the same size.
absl::Status CopyTensor(TensorReader& from, size_t tensor, TensorWriter& to, size_t place);

class Splice {
 public:
  // Is given a file's tensor. It may change its names and role, and gives whether to take it.
  using Choice = std::function<bool(TensorInfo& tensor)>;

  void Add(TensorReader file, const Choice& choose);

  const Layout& layout() const { return layout_; }
  // This must outlive it.
  ChunkSource Source();
  absl::Status Write(const Path& path);

 private:
  struct Origin {
    std::shared_ptr<TensorReader> file;
    size_t tensor = 0;
  };

  Layout layout_;
  std::vector<Origin> origins_;
};

}  // namespace regatta
