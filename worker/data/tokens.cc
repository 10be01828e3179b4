#include "worker/data/tokens.h"

#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"
#include "worker/data/watched_files.h"
#include "worker/text/withheld.h"

namespace regatta {
namespace {

constexpr size_t kReadBytes = 1 << 20;
constexpr size_t kMaxSequences = std::numeric_limits<int32_t>::max();

size_t WidthOf(const std::string& dtype) {
  if (dtype == "uint8") return 1;
  return dtype == "uint16" ? 2 : 4;
}

// The last token is only ever a label.
size_t SequencesIn(const v1::JobSpec& spec, size_t tokens) {
  return tokens == 0 ? 0 : (tokens - 1) / spec.data().sequence_length();
}

template <typename Token>
uint32_t Largest(std::string_view bytes) {
  Token largest = 0;
  for (size_t i = 0; i < bytes.size(); i += sizeof(Token)) {
    Token token = 0;
    std::memcpy(&token, bytes.data() + i, sizeof(Token));
    largest = std::max(largest, token);
  }
  return largest;
}

// Reading, unlike touching the mapping, leaves the file out of this process's resident memory.
absl::Status CheckIds(const v1::JobSpec& spec, const File& file, Text& text) {
  const auto largest_of = text.width == 1   ? Largest<uint8_t>
                          : text.width == 2 ? Largest<uint16_t>
                                            : Largest<uint32_t>;
  const uint32_t vocabulary = VocabularyOf(spec);
  std::string piece;
  for (size_t offset = 0; offset < text.tokens * text.width; offset += piece.size()) {
    piece.resize(std::min(kReadBytes, text.tokens * text.width - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, piece));
    text.crc = Crc32(piece, text.crc);
    if (const uint32_t largest = largest_of(piece); largest >= vocabulary) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s holds the token %s, but the model's vocab_size is %d. Raise that, or set "
          "data.tokens.dtype if the ids are not %s.",
          file.path().string(), FromData(absl::StrCat(largest)), vocabulary,
          spec.data().tokens().dtype()));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSize(const v1::JobSpec& spec, const File& file, uint64_t bytes) {
  const std::string& dtype = spec.data().tokens().dtype();
  const size_t tokens = bytes / WidthOf(dtype);
  if (bytes % WidthOf(dtype) != 0) {
    return absl::InvalidArgumentError(absl::StrCat("its ", bytes, " bytes are not whole ", dtype,
                                                   " ids. Check it, or set data.tokens.dtype."));
  }
  if (const size_t count = SequencesIn(spec, tokens); count == 0 || count > kMaxSequences) {
    return absl::InvalidArgumentError(
        absl::StrCat("its ", Counted(tokens, "token"), " must make from 1 to ", kMaxSequences,
                     " samples, with one token to spare. Change data.sequence_length, which is ",
                     spec.data().sequence_length(), "."));
  }
  // Its header would pass for tokens.
  constexpr std::string_view kNumpyMagic = "\x93NUMPY";
  if (std::string start(kNumpyMagic.size(), ' ');
      file.ReadAt(0, start).ok() && start == kNumpyMagic) {
    return absl::InvalidArgumentError("it is a .npy file. Write bare ids, with ndarray.tofile.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Text> MapText(const v1::JobSpec& spec, const DataContext& context,
                             const Path& name) {
  ASSIGN_OR_RETURN(const Path path, context.Resolve(name));
  // Opening a pipe would wait for ever.
  if (std::error_code missing; Exists(path) && !std::filesystem::is_regular_file(path, missing)) {
    return absl::InvalidArgumentError(path.string() + " is not a file of tokens.");
  }
  RETURN_IF_ERROR(WatchFile(path));
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const uint64_t bytes, file.Size());
  RETURN_IF_ERROR(Prefixed(path.string(), CheckSize(spec, file, bytes)));
  Text text;
  text.width = WidthOf(spec.data().tokens().dtype());
  text.tokens = bytes / text.width;
  RETURN_IF_ERROR(CheckIds(spec, file, text));
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (mapping == MAP_FAILED) return FileError(errno, "map", path);
  madvise(mapping, bytes, MADV_RANDOM);
  text.bytes = {static_cast<char*>(mapping), [bytes](char* start) { munmap(start, bytes); }};
  return text;
}

// The names of a shard's files. All but the first may be empty.
struct TokenFiles {
  Path train;
  Path test = {};
  Path validation = {};
};

absl::StatusOr<TokenFiles> FilesInFolder(const v1::JobSpec& spec, Path folder, uint32_t shard) {
  const uint32_t clients = IsLocal(spec) ? spec.workers().count() : 1;
  const auto file = [&](std::string_view split, uint32_t number) {
    return folder / absl::StrCat(split, "_", number, ".bin");
  };
  if (!Exists(file("train", shard)) && Exists(folder / absl::StrCat(clients)))
    folder /= absl::StrCat(clients);
  if (!IsLocal(spec) && Exists(file("train", 1))) {
    return absl::InvalidArgumentError(
        folder.string() +
        R"( has the files of several clients. Set "partition": {"local": {}} in "data", or name one file.)");
  }
  if (Exists(file("train", clients))) {
    uint32_t found = clients;
    while (Exists(file("train", found))) ++found;
    return absl::InvalidArgumentError(absl::StrCat(
        folder.string(), " has the files of ", found, " clients, but workers.count is ", clients,
        ", so some would be left out. Set it to ", found, "."));
  }
  TokenFiles files{file("train", shard)};
  if (Exists(file("test", shard))) files.test = file("test", shard);
  for (const char* split : {"val", "valid"}) {
    if (Exists(file(split, shard))) files.validation = file(split, shard);
  }
  return files;
}

absl::StatusOr<TokenFiles> FindFiles(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Tokens& settings = spec.data().tokens();
  ASSIGN_OR_RETURN(const Path path, context.ResolveForShard(settings.path()));
  TokenFiles files{path};
  if (std::error_code missing; std::filesystem::is_directory(path, missing)) {
    ASSIGN_OR_RETURN(files, FilesInFolder(spec, path, context.slot));
  }
  if (settings.has_test_path()) {
    ASSIGN_OR_RETURN(files.test, context.ResolveForShard(settings.test_path()));
  }
  return files;
}

}  // namespace

Samples AllSequences(const v1::JobSpec& spec, const Text& text) {
  Samples samples;
  samples.shape.push_back(spec.data().sequence_length());
  samples.text = text;
  samples.labels.resize(SequencesIn(spec, text.tokens));
  std::iota(samples.labels.begin(), samples.labels.end(), 0);
  return samples;
}

Dataset SplitText(const v1::JobSpec& spec, const Text& text) {
  const Samples all = AllSequences(spec, text);
  const std::vector<bool> held = ChooseHoldout(spec, all.size());
  Dataset data{.train = all, .test = all, .classes = VocabularyOf(spec)};
  std::erase_if(data.train.labels, [&](int32_t place) { return held[place]; });
  std::erase_if(data.test.labels, [&](int32_t place) { return !held[place]; });
  return data;
}

absl::StatusOr<Dataset> LoadTokens(const v1::JobSpec& spec, const DataContext& context) {
  ASSIGN_OR_RETURN(const TokenFiles files, FindFiles(spec, context));
  ASSIGN_OR_RETURN(const Text train, MapText(spec, context, files.train));
  Dataset data = SplitText(spec, train);
  if (!files.test.empty()) {
    ASSIGN_OR_RETURN(const Text test, MapText(spec, context, files.test));
    data.train = AllSequences(spec, train);
    data.test = AllSequences(spec, test);
  }
  if (!files.validation.empty() && Validates(spec)) {
    ASSIGN_OR_RETURN(const Text validation, MapText(spec, context, files.validation));
    data.validation = AllSequences(spec, validation);
  }
  return data;
}

}  // namespace regatta
