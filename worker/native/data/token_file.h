// One file of token ids.
#pragma once

#include <string>

#include "worker/native/data/dataset.h"

namespace regatta {

// Where a file's ids are.
struct TokenLayout {
  uint64_t offset = 0;
  uint64_t count = 0;
  // As `data.tokens.dtype` spells it, or "int8", "int16" or "uint64".
  std::string dtype;
  // Whether the file gives its own layout, in NumPy's header or llm.c's.
  bool headed = false;
};

// `start` is the beginning of a file of `bytes`. Without a header, its ids are of `bare_dtype`.
absl::StatusOr<TokenLayout> ReadTokenLayout(std::string_view start, uint64_t bytes,
                                            const std::string& bare_dtype);

// Reads the file through once to check every id, and maps it onto the end of `text`. Gives its
// dtype.
absl::StatusOr<std::string> AppendTokenFile(const Path& path, const std::string& bare_dtype,
                                            uint32_t vocabulary, const DataContext& context,
                                            Text& text);

}  // namespace regatta
