#include "worker/native/data/token_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

constexpr size_t kReadBytes = 1 << 20;
constexpr std::string_view kNumpyMagic = "\x93NUMPY";
// llm.c's header is 256 numbers. The first three are one of these magic numbers, a version, and the
// count of the ids.
constexpr size_t kLlmcHeaderBytes = 1024;
constexpr uint32_t kLlmcNarrow = 20240520;
constexpr uint32_t kLlmcWide = 20240801;
// Fewer ids could have a zero in every second place by chance.
constexpr size_t kIdsToJudgeWidth = 32;

size_t WidthOf(const std::string& dtype) {
  size_t bits = 0;
  return absl::SimpleAtoi(dtype.substr(dtype.find('t') + 1), &bits) ? bits / 8 : 1;
}

uint32_t NumberAt(std::string_view bytes, size_t offset, size_t width = 4) {
  uint32_t number = 0;
  bytes.substr(std::min(offset, bytes.size())).copy(reinterpret_cast<char*>(&number), width);
  return number;
}

// The text between `open` and `close` that follows a key of the header's Python dict.
std::string_view EntryOf(std::string_view header, std::string_view key, char open, char close) {
  const size_t at = header.find(key);
  const size_t begin = at == header.npos ? at : header.find(open, at + key.size());
  if (begin == header.npos) return "";
  header.remove_prefix(begin + 1);
  return header.substr(0, header.find(close));
}

absl::StatusOr<TokenLayout> ReadNumpyLayout(std::string_view start) {
  const size_t length_bytes = NumberAt(start, kNumpyMagic.size(), 1) == 1 ? 2 : 4;
  TokenLayout layout{.offset = 8 + length_bytes + uint64_t{NumberAt(start, 8, length_bytes)},
                     .count = 1,
                     .dtype = {},
                     .headed = true};
  const std::string_view header = start.substr(0, layout.offset);
  const std::string_view type = EntryOf(header, "'descr':", '\'', '\'');
  if (type.empty()) return absl::InvalidArgumentError("its header is damaged. Save it again.");
  const bool integers = type.size() == 3 && (type[0] == '<' || type.starts_with('|')) &&
                        (type[1] == 'u' || type[1] == 'i') &&
                        std::string_view("1248").find(type[2]) != type.npos;
  if (!integers) {
    return absl::InvalidArgumentError(
        absl::StrCat("it holds ", FromData(Quoted(type)),
                     ", and not little-endian integers. Save it with astype(\"<u4\")."));
  }
  layout.dtype = absl::StrCat(type[1] == 'u' ? "uint" : "int", 8 * (type[2] - '0'));
  size_t dimensions = 0;
  for (const std::string_view text :
       absl::StrSplit(EntryOf(header, "'shape':", '(', ')'), ',', absl::SkipWhitespace())) {
    uint64_t extent = 0;
    if (!absl::SimpleAtoi(text, &extent) ||
        __builtin_mul_overflow(layout.count, extent, &layout.count))
      return absl::InvalidArgumentError("its header is damaged. Save it again.");
    ++dimensions;
  }
  if (dimensions > 1 && header.find("'fortran_order': True") != header.npos)
    return absl::InvalidArgumentError("it is stored column by column. Save it with ravel().");
  return layout;
}

struct IdSurvey {
  uint64_t largest = 0;
  // The ids in every second place, joined by OR.
  uint64_t odd_places = 0;
};

template <typename Token>
void SurveyIds(std::string_view bytes, IdSurvey& survey) {
  Token largest = 0;
  Token odd_places = 0;
  for (size_t i = 0; i < bytes.size() / sizeof(Token); ++i) {
    Token token = 0;
    std::memcpy(&token, bytes.data() + i * sizeof(Token), sizeof(Token));
    largest = std::max(largest, token);
    odd_places |= i % 2 == 1 ? token : 0;
  }
  survey = {std::max<uint64_t>(survey.largest, largest), survey.odd_places | odd_places};
}

absl::Status CheckIds(const IdSurvey& survey, const TokenLayout& layout, uint32_t vocabulary) {
  const size_t width = WidthOf(layout.dtype);
  if (!layout.dtype.starts_with('u') && survey.largest >> (8 * width - 1) != 0)
    return absl::InvalidArgumentError(
        "it holds a negative id. Store the tokens alone, without labels or padding.");
  if (survey.largest >= vocabulary) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it holds the token ", FromData(absl::StrCat(survey.largest)),
        ", but the model's vocab_size is ", vocabulary, ". Raise that",
        layout.headed ? "."
                      : ", or set data.tokens.dtype if the ids are not " + layout.dtype + "."));
  }
  // If ids are read at half their real width, every second one is an upper half, and so is zero.
  const bool could_be_wider = !layout.headed && (width == 2 || width == 4) && layout.count % 2 == 0;
  if (!could_be_wider || layout.count < kIdsToJudgeWidth || survey.odd_places != 0 ||
      survey.largest == 0)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("every second id is 0, so they look wider than ", layout.dtype,
                   R"(. In data.tokens, write "dtype": "int64" if NumPy's default type wrote them)",
                   width == 2 ? R"(, or "dtype": "uint32".)" : ".", " A .npy file says its own."));
}

}  // namespace

absl::StatusOr<TokenLayout> ReadTokenLayout(std::string_view start, uint64_t bytes,
                                            const std::string& bare_dtype) {
  TokenLayout layout{.offset = 0, .count = bytes / WidthOf(bare_dtype), .dtype = bare_dtype};
  if (start.starts_with(kNumpyMagic)) {
    ASSIGN_OR_RETURN(layout, ReadNumpyLayout(start));
  } else if (const uint32_t magic = NumberAt(start, 0);
             magic == kLlmcNarrow || magic == kLlmcWide) {
    layout = {kLlmcHeaderBytes, NumberAt(start, 8), magic == kLlmcNarrow ? "uint16" : "uint32",
              true};
  }
  const size_t width = WidthOf(layout.dtype);
  if (layout.offset <= bytes && (bytes - layout.offset) % width == 0 &&
      (bytes - layout.offset) / width == layout.count)
    return layout;
  return absl::InvalidArgumentError(
      layout.headed ? absl::StrCat("its header promises ", Counted(layout.count, "id"),
                                   ", which its ", bytes, " bytes are not. Get it again.")
                    : absl::StrCat("its ", bytes, " bytes are not whole ", bare_dtype,
                                   " ids. Check it, or set data.tokens.dtype."));
}

absl::StatusOr<std::string> AppendTokenFile(const Path& path, const std::string& bare_dtype,
                                            uint32_t vocabulary, const DataContext& context,
                                            Text& text) {
  // Opening a pipe would wait for ever.
  if (std::error_code missing; Exists(path) && !std::filesystem::is_regular_file(path, missing))
    return absl::InvalidArgumentError(path.string() + " is not a file of tokens.");
  RETURN_IF_ERROR(WatchFile(path));
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const uint64_t bytes, file.Size());
  std::string piece(std::min<uint64_t>(bytes, 1 << 16), '\0');
  RETURN_IF_ERROR(file.ReadAt(0, piece));
  const absl::StatusOr<TokenLayout> layout = ReadTokenLayout(piece, bytes, bare_dtype);
  RETURN_IF_ERROR(Prefixed(path.string(), layout.status()));
  const size_t width = WidthOf(layout->dtype);
  const auto add = width == 1   ? SurveyIds<uint8_t>
                   : width == 2 ? SurveyIds<uint16_t>
                   : width == 4 ? SurveyIds<uint32_t>
                                : SurveyIds<uint64_t>;
  IdSurvey survey;
  uint32_t crc = 0;
  // Reading, unlike touching the mapping, leaves the file out of this process's resident memory.
  for (uint64_t offset = layout->offset; offset < bytes; offset += piece.size(), context.tick()) {
    piece.resize(std::min(kReadBytes, bytes - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, piece));
    crc = Crc32(piece, crc);
    add(piece, survey);
  }
  RETURN_IF_ERROR(Prefixed(path.string(), CheckIds(survey, *layout, vocabulary)));
  if (layout->count == 0) return layout->dtype;
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (mapping == MAP_FAILED) return FileError(errno, "map", path);
  madvise(mapping, bytes, MADV_RANDOM);
  text.Append(
      {static_cast<char*>(mapping) + layout->offset, [=](char*) { munmap(mapping, bytes); }},
      layout->count, width, crc);
  return layout->dtype;
}

}  // namespace regatta
