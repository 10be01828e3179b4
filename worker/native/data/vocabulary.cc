#include "worker/native/data/vocabulary.h"

#include "worker/native/data/cells.h"

namespace regatta {

int32_t Vocabulary::Add(const std::string& word) {
  const auto [entry, added] = numbers_.try_emplace(word, words_.size());
  if (!added) return entry->second;
  words_.push_back(word);
  if (std::string whole = WithoutZeroDecimals(word); whole != word)
    wholes_.try_emplace(std::move(whole), entry->second);
  return entry->second;
}

std::optional<int32_t> Vocabulary::Find(const std::string& word) const {
  if (const auto found = numbers_.find(word); found != numbers_.end()) return found->second;
  const std::string whole = WithoutZeroDecimals(word);
  for (const auto* numbers : {&numbers_, &wholes_}) {
    if (const auto found = numbers->find(whole); found != numbers->end()) return found->second;
  }
  return std::nullopt;
}

std::string Vocabulary::KeyOf(int32_t number) const {
  std::string whole = WithoutZeroDecimals(words_[number]);
  return Find(whole) == number ? whole : words_[number];
}

}  // namespace regatta
