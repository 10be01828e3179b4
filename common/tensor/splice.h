// A list of tensors that is put together from files, without holding any of them in memory.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/tensor/stream.h"
#include "common/tensor/tensor_file.h"

namespace regatta {

// Copies the whole of one tensor of a file to the tensor `place` of `to`, which has the same size.
absl::Status CopyTensor(TensorReader& from, size_t tensor, TensorWriter& to, size_t place);

class Splice {
 public:
  // Is called with each of a file's tensors. It may change the tensor's names and role, and gives
  // whether to take the tensor.
  using Choice = std::function<bool(TensorInfo& tensor)>;

  void Add(TensorReader file, const Choice& choose);

  const Layout& layout() const { return layout_; }
  // The Splice must outlive the result.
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
