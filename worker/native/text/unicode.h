// Regular expressions and normal forms for UTF-8, over ICU. Text is valid, and under 2 GiB.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace regatta {

// Not thread-safe, and not re-entrant.
class Pattern {
 public:
  // FailedPrecondition if ICU does not understand it.
  static absl::StatusOr<Pattern> Compile(const std::string& expression);

  // Reports the matches and what lies between them, in order. No piece is empty.
  void Split(std::string_view text, absl::FunctionRef<void(std::string_view)> on_piece);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// `form` is "NFC", "NFD", "NFKC" or "NFKD". As in the tokenizers library, whose tables are those of
// Unicode 9, later characters stay as they are.
std::string InNormalForm(std::string_view form, std::string_view text);

// A key that is the same for texts that differ only in letter case or in how a character is
// encoded.
std::string LookalikeKey(std::string_view text);

}  // namespace regatta
