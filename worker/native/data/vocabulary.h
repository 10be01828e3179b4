#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace regatta {

// The different words of a column, numbered as they are first met.
class Vocabulary {
 public:
  Vocabulary() = default;
  template <typename Words>
  explicit Vocabulary(const Words& words) {
    for (const std::string& word : words) Add(word);
  }

  // Gives the word's number.
  int32_t Add(const std::string& word);
  // The number of the word itself, or else of a word that is the same whole number, such as "1.0"
  // for "1".
  std::optional<int32_t> Find(const std::string& word) const;
  // The form that other files' words are matched with: "1" for "1.0", unless this vocabulary has
  // both.
  std::string KeyOf(int32_t number) const;

  const std::vector<std::string>& words() const { return words_; }
  size_t size() const { return words_.size(); }

 private:
  std::vector<std::string> words_;
  std::unordered_map<std::string, int32_t> numbers_;
  // Maps a whole number such as "1" to the first word that spells it with decimals, such as "1.0".
  std::unordered_map<std::string, int32_t> wholes_;
};

}  // namespace regatta
