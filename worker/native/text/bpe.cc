#include "worker/native/text/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxRememberedWords = 200'000;
constexpr size_t kMaxRememberedBytes = 64;

// GPT-2's spelling: a visible Latin-1 byte stands for itself, and the others for U+0100 onwards.
std::string SpellBytes(std::string_view bytes) {
  std::string spelt;
  for (const char c : bytes) {
    uint32_t code = static_cast<uint8_t>(c);
    if (code <= 0x20) {
      code += 0x100;
    } else if (code >= 0x7F && code <= 0xA0) {
      code += 0x121 - 0x7F;
    } else if (code == 0xAD) {
      code = 0x143;
    }
    if (code >= 0x80) spelt += static_cast<char>(0xC0 | code >> 6);
    spelt += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return spelt;
}

// The first space mark that follows another character, or the end.
size_t NextWordStart(std::string_view text) {
  size_t at = 0;
  while (text.substr(at).starts_with(kSpaceMark)) at += kSpaceMark.size();
  return std::min(text.find(kSpaceMark, at), text.size());
}

absl::Status Lacks(std::string_view token) {
  return absl::FailedPreconditionError(
      absl::StrCat("the tokenizer uses ", Quoted(token),
                   ", which its vocabulary lacks. Save or download it again."));
}

}  // namespace

absl::StatusOr<Bpe> Bpe::Make(BpeSpec spec, bool byte_level) {
  Bpe bpe;
  const auto merges = std::exchange(spec.merges, {});
  bpe.spec_ = std::move(spec);
  bpe.byte_level_ = byte_level;
  bpe.merges_.reserve(merges.size());
  for (uint32_t rank = 0; const auto& [left, right] : merges) {
    const std::string both = left + right;
    for (const std::string* token : {&left, &right, &both}) {
      if (bpe.IdOf(*token) == kNone) return Lacks(*token);
    }
    bpe.merges_[{bpe.IdOf(left), bpe.IdOf(right)}] = {rank++, bpe.IdOf(both)};
  }
  if (!bpe.spec_.unknown.empty()) {
    bpe.unknown_ = bpe.IdOf(bpe.spec_.unknown);
    if (bpe.unknown_ == kNone) return Lacks(bpe.spec_.unknown);
  }
  for (size_t byte = 0; byte < bpe.fallback_.size(); ++byte) {
    bpe.fallback_[byte] =
        bpe.spec_.byte_fallback ? bpe.IdOf(absl::StrFormat("<0x%02X>", byte)) : kNone;
  }
  bpe.marks_start_words_ = bpe.MarksStartWords();
  return bpe;
}

uint32_t Bpe::IdOf(std::string_view token) const {
  const auto found = spec_.vocabulary.find(token);
  return found == spec_.vocabulary.end() ? kNone : found->second;
}

// Llama 2 takes a whole text as one word. If no token reaches across the start of a real word,
// cutting there changes nothing, and lets the words be remembered.
bool Bpe::MarksStartWords() const {
  return !byte_level_ && !spec_.ignore_merges && IdOf(kSpaceMark) != kNone &&
         std::ranges::count(fallback_, kNone) == 0 &&
         std::ranges::all_of(spec_.vocabulary, [](const auto& entry) {
           return NextWordStart(entry.first) == entry.first.size();
         });
}

void Bpe::Encode(std::string_view word, std::vector<uint32_t>& ids) {
  while (!word.empty()) {
    const size_t end = marks_start_words_ ? NextWordStart(word) : word.size();
    EncodeRemembering(word.substr(0, end), ids);
    word.remove_prefix(end);
  }
}

void Bpe::EncodeRemembering(std::string_view word, std::vector<uint32_t>& ids) {
  if (const auto found = remembered_.find(word); found != remembered_.end()) {
    ids.insert(ids.end(), found->second.begin(), found->second.end());
    return;
  }
  std::vector<uint32_t> fresh = byte_level_ ? EncodeAfresh(SpellBytes(word)) : EncodeAfresh(word);
  ids.insert(ids.end(), fresh.begin(), fresh.end());
  if (word.size() > kMaxRememberedBytes) return;
  // A full cache is emptied. The common words are soon back, and a file's language may change on
  // the way.
  if (remembered_.size() == kMaxRememberedWords) remembered_.clear();
  remembered_.emplace(word, std::move(fresh));
}

std::vector<uint32_t> Bpe::EncodeAfresh(std::string_view word) const {
  if (spec_.ignore_merges && IdOf(word) != kNone) return {IdOf(word)};
  std::vector<uint32_t> ids = Characters(word);
  ApplyMerges(ids);
  return ids;
}

// Without an unknown token, the tokenizers library drops what it cannot spell.
std::vector<uint32_t> Bpe::Characters(std::string_view word) const {
  const auto fallback = [&](char byte) { return fallback_[static_cast<uint8_t>(byte)]; };
  std::vector<uint32_t> ids;
  bool owes_unknown = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, std::max<size_t>(Utf8Length(word), 1));
    word.remove_prefix(character.size());
    if (const uint32_t id = IdOf(character); id != kNone) {
      if (std::exchange(owes_unknown, false)) ids.push_back(unknown_);
      ids.push_back(id);
    } else if (std::ranges::count(character, kNone, fallback) == 0) {
      std::ranges::transform(character, std::back_inserter(ids), fallback);
    } else if (unknown_ != kNone) {
      if (std::exchange(owes_unknown, true) && !spec_.fuse_unknown) ids.push_back(unknown_);
    }
  }
  if (owes_unknown) ids.push_back(unknown_);
  return ids;
}

// The symbols form a linked list, and a heap holds the (rank, position) of pairs that could merge.
void Bpe::ApplyMerges(std::vector<uint32_t>& ids) const {
  using Candidate = std::pair<uint32_t, uint32_t>;
  const auto count = static_cast<uint32_t>(ids.size());
  std::vector<uint32_t> before(count);
  std::vector<uint32_t> after(count);
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> heap;
  const auto merge_at = [&](uint32_t at) -> const Merge* {
    if (at >= count || after[at] >= count) return nullptr;
    const auto found = merges_.find({ids[at], ids[after[at]]});
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto offer = [&](uint32_t at) {
    if (const Merge* merge = merge_at(at)) heap.emplace(merge->rank, at);
  };
  for (uint32_t at = 0; at < count; ++at) {
    before[at] = at - 1;
    after[at] = at + 1;
    offer(at);
  }
  while (!heap.empty()) {
    const auto [rank, at] = heap.top();
    heap.pop();
    const Merge* merge = merge_at(at);
    // The candidate is stale if one of its two symbols has since been merged with another.
    if (merge == nullptr || merge->rank != rank) continue;
    ids[at] = merge->id;
    ids[after[at]] = kNone;
    after[at] = after[after[at]];
    if (after[at] < count) before[after[at]] = at;
    offer(before[at]);
    offer(at);
  }
  std::erase(ids, kNone);
}

}  // namespace regatta
