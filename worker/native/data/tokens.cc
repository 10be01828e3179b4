#include "worker/native/data/tokens.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/readings.h"
#include "common/job/traits.h"
#include "worker/native/data/folders.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/token_file.h"
#include "worker/native/text/token_folder.h"

namespace regatta {
namespace {

constexpr size_t kMaxSequences = std::numeric_limits<int32_t>::max();

// The last token is only ever a label.
size_t SequencesIn(const v1::JobSpec& spec, size_t tokens) {
  return tokens == 0 ? 0 : (tokens - 1) / spec.data().sequence_length();
}

// A split's files are read as one, in their order.
using TokenFiles = std::map<DataSplit, std::vector<Path>>;

// Finds this client's files in a folder that `worker tokenize` wrote, which has a file of each
// split for each client.
absl::StatusOr<TokenFiles> FilesOfClient(const v1::JobSpec& spec, const Path& folder,
                                         const DataContext& context) {
  const uint32_t shard = context.slot;
  const uint32_t clients = IsLocal(spec) ? spec.workers().count() : 1;
  const auto file = [&](std::string_view split, uint32_t number) {
    return folder / absl::StrCat(split, "_", number, ".bin");
  };
  if (!IsLocal(spec) && Exists(file("train", 1))) {
    return absl::InvalidArgumentError(
        folder.string() +
        R"( has the files of several clients. Set "partition": {"local": {}} in "data", or name one file. If they are shards of one corpus, number them as train_00.bin and so on.)");
  }
  if (Exists(file("train", clients)) && context.format0 == nullptr) {
    uint32_t found = clients;
    while (Exists(file("train", found))) ++found;
    return absl::InvalidArgumentError(absl::StrCat(
        folder.string(), " has the files of ", found, " clients, but workers.count is ", clients,
        ", so some would be left out. Set it to ", found, "."));
  }
  TokenFiles files{{DataSplit::kTrain, {file("train", shard)}}};
  if (Exists(file("test", shard))) files[DataSplit::kTest] = {file("test", shard)};
  for (const char* split : {"val", "valid"}) {
    if (Exists(file(split, shard))) files[DataSplit::kValidation] = {file(split, shard)};
  }
  return files;
}

bool HoldsTokens(const Path& file) {
  const std::string extension = absl::AsciiStrToLower(file.extension().string());
  return (extension == ".bin" || extension == ".npy") && !IsClutter(file) &&
         file.filename() != "ref.bin";
}

// Whether the file is named like one client's, such as valid_3.bin.
bool IsOfClient(const Path& file) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(file.stem().string(), absl::MaxSplits('_', 1));
  uint32_t number = 0;
  return SplitCalled(parts.first) != DataSplit::kNone && file.extension() == ".bin" &&
         absl::SimpleAtoi(parts.second, &number) && parts.second == absl::StrCat(number);
}

// Sorts a folder's token files into splits by the words of their names, such as
// corpus_train_000001.npy.
absl::StatusOr<TokenFiles> ShardsIn(const Path& folder) {
  TokenFiles files;
  for (const Path& file : EntriesOf(folder)) {
    if (HoldsTokens(file)) {
      files[SplitNamedIn(file.stem().string())].push_back(file);
    } else if (!IsClutter(file) &&
               (HoldsTokens(file.stem()) || std::ranges::any_of(EntriesOf(file), HoldsTokens))) {
      return absl::InvalidArgumentError(file.string() +
                                        " would be left out: only the .bin and .npy files in the "
                                        "folder itself are read. Unpack it or move it.");
    }
  }
  if (files.empty())
    return absl::InvalidArgumentError(folder.string() +
                                      " has no .bin or .npy files, such as train.bin.");
  if (files.contains(DataSplit::kNone) && files.size() > 1) {
    return absl::InvalidArgumentError(
        files[DataSplit::kNone][0].string() +
        R"( is not named like the other shards. Put "train", "val" or "test" in its name, or move it away.)");
  }
  // A shard that is added, such as the tenth, comes last even if the numbers are not padded.
  for (auto& [split, shards] : files)
    std::ranges::stable_sort(shards, {}, [](const Path& file) { return file.native().size(); });
  return files;
}

absl::StatusOr<TokenFiles> FindFiles(const v1::JobSpec& spec, const std::string& name,
                                     const DataContext& context) {
  ASSIGN_OR_RETURN(Path path, context.ResolveForShard(name));
  if (std::error_code missing; !std::filesystem::is_directory(path, missing))
    return TokenFiles{{DataSplit::kNone, {path}}};
  const auto has_clients = [&](const Path& folder) {
    return Exists(folder / "train_0.bin") ||
           Exists(folder / absl::StrCat("train_", context.slot, ".bin"));
  };
  const Path inner = path / absl::StrCat(IsLocal(spec) ? spec.workers().count() : 1);
  if (!has_clients(path) && has_clients(inner)) path = inner;
  const std::vector<Path> entries = EntriesOf(path);
  const auto stray = std::ranges::find_if(
      entries, [](const Path& file) { return HoldsTokens(file) && !IsOfClient(file); });
  if (has_clients(path) && (stray == entries.end() || context.format0 != nullptr))
    return FilesOfClient(spec, path, context);
  if (has_clients(path) && IsLocal(spec))
    return absl::InvalidArgumentError(stray->string() +
                                      " is no client's, and would be left out. Name it in "
                                      "test_path from another folder, or move it away.");
  ASSIGN_OR_RETURN(TokenFiles files, ShardsIn(path));
  // The validation files serve for testing, since most corpora have no other split to be tested on.
  if (files.contains(DataSplit::kValidation) && !files.contains(DataSplit::kTest) &&
      !Validates(spec))
    files[DataSplit::kTest] = std::move(files.extract(DataSplit::kValidation).mapped());
  return files;
}

// The dtype of a file without a header. `worker tokenize` writes it in kClientsFile, and otherwise
// the job gives it.
absl::StatusOr<std::string> BareDtypeOf(const v1::JobSpec& spec, const Path& file,
                                        const DataContext& context) {
  constexpr size_t kMaxBytes = 64 << 20;
  const Path path = file.parent_path() / kClientsFile;
  if (!Exists(path)) return spec.data().tokens().dtype();
  ASSIGN_OR_RETURN(const Path allowed, context.ResolveFile(path));
  ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(allowed, kMaxBytes));
  const Json summary = ParseDocument(bytes).value_or(Json());
  for (const char* dtype : {"uint16", "uint32"}) {
    if (summary.contains("dtype") && summary["dtype"] == dtype) return dtype;
  }
  return spec.data().tokens().dtype();
}

absl::StatusOr<Text> MapText(const v1::JobSpec& spec, const std::vector<Path>& files,
                             const DataContext& context, std::string& dtype) {
  ASSIGN_OR_RETURN(const std::string bare, BareDtypeOf(spec, files[0], context));
  Text text;
  for (const Path& name : files) {
    ASSIGN_OR_RETURN(const Path path, context.Resolve(name));
    ASSIGN_OR_RETURN(dtype, AppendTokenFile(path, bare, VocabularyOf(spec), context, text));
  }
  if (const size_t count = SequencesIn(spec, text.tokens()); count > 0 && count <= kMaxSequences)
    return text;
  return absl::InvalidArgumentError(absl::StrCat(
      files[0].string(), ": its ", Counted(text.tokens(), "token"), " must make from 1 to ",
      kMaxSequences, " samples, with one token to spare. Change data.sequence_length, which is ",
      spec.data().sequence_length(), "."));
}

// Takes the files of the first of those splits that has any.
std::vector<Path> TakeFiles(TokenFiles& files, std::initializer_list<DataSplit> splits) {
  for (const DataSplit split : splits) {
    if (files.contains(split)) return std::move(files.extract(split).mapped());
  }
  return {};
}

}  // namespace

Samples AllSequences(const v1::JobSpec& spec, const Text& text) {
  Samples samples;
  samples.shape.push_back(spec.data().sequence_length());
  samples.text = text;
  samples.labels.resize(SequencesIn(spec, text.tokens()));
  std::iota(samples.labels.begin(), samples.labels.end(), 0);
  return samples;
}

Dataset AsTrainingText(const v1::JobSpec& spec, const Text& text) {
  Dataset data{.train = AllSequences(spec, text), .test = {}};
  data.found.set_classes(VocabularyOf(spec));
  return data;
}

absl::StatusOr<Dataset> LoadTokens(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Tokens& settings = spec.data().tokens();
  ASSIGN_OR_RETURN(TokenFiles files, FindFiles(spec, settings.path(), context));
  const std::vector<Path> training = TakeFiles(files, {DataSplit::kTrain, DataSplit::kNone});
  if (training.empty())
    return absl::InvalidArgumentError(settings.path() +
                                      R"( has no file with "train" in its name.)");
  std::string dtype;
  ASSIGN_OR_RETURN(const Text train, MapText(spec, training, context, dtype));
  Dataset data = AsTrainingText(spec, train);
  data.found.set_input_type(dtype);
  ASSIGN_OR_RETURN(TokenFiles named, settings.has_test_path()
                                         ? FindFiles(spec, settings.test_path(), context)
                                         : TokenFiles());
  const std::vector<Path> testing =
      settings.has_test_path() ? TakeFiles(named, {DataSplit::kTest, DataSplit::kValidation,
                                                   DataSplit::kNone, DataSplit::kTrain})
                               : TakeFiles(files, {DataSplit::kTest});
  if (testing.empty()) {
    RETURN_IF_ERROR(HoldOut(spec, context, data));
  } else {
    ASSIGN_OR_RETURN(const Text test, MapText(spec, testing, context, dtype));
    data.test = AllSequences(spec, test);
  }
  if (files.contains(DataSplit::kValidation) && Validates(spec)) {
    ASSIGN_OR_RETURN(const Text validation,
                     MapText(spec, TakeFiles(files, {DataSplit::kValidation}), context, dtype));
    data.validation = AllSequences(spec, validation);
  }
  for (const auto& [split, unused] : files) {
    if (unused != testing)
      data.found.add_notes(absl::StrCat("the folder's ",
                                        split == DataSplit::kTest ? "test" : "validation",
                                        " tokens are not read"));
  }
  return data;
}

}  // namespace regatta
