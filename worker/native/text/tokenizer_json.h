// The parts of a tokenizer.json. A field of the wrong type throws nlohmann::json::exception.
#pragma once

#include <nlohmann/json.hpp>

#include "absl/status/status.h"
#include "worker/native/text/tokenizer_spec.h"

namespace regatta {

// Returns JSON null if `object` is not an object, or has no such key.
const nlohmann::json& FieldOf(const nlohmann::json& object, const char* key);

// For a field that may be missing or null.
template <typename T>
T FieldOr(const nlohmann::json& object, const char* key, const T& fallback) {
  const nlohmann::json& field = FieldOf(object, key);
  return field.is_null() ? fallback : field.get<T>();
}

// The vocabulary and the merges of "model".
absl::Status ReadVocabulary(const nlohmann::json& model, BpeSpec& bpe);
// The normalisers, the splitters and the options of BPE.
absl::Status ReadSteps(const nlohmann::json& file, TokenizerSpec& spec);

SplitterSpec ByteLevelSplitter(bool add_prefix_space);

}  // namespace regatta
