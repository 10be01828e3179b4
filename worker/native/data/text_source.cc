#include "worker/native/data/text_source.h"

#include <limits>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "common/tensor/dtype.h"
#include "worker/native/data/holdout.h"
#include "worker/native/data/tokens.h"
#include "worker/native/text/documents.h"
#include "worker/native/text/tokenizer.h"
#include "worker/native/text/withheld.h"

namespace regatta {
namespace {

// This limit also keeps the number of samples within an int32.
constexpr size_t kMaxTokens = std::numeric_limits<int32_t>::max();

absl::Status Append(const std::vector<uint32_t>& ids, uint32_t vocabulary, size_t width,
                    std::string& bytes) {
  for (const uint32_t id : ids) {
    if (id >= vocabulary) {
      return absl::InvalidArgumentError(
          absl::StrCat("the tokenizer gives the id ", FromData(absl::StrCat(id)),
                       ", but the model's vocab_size is ", vocabulary,
                       ". Use the tokenizer that belongs to the model."));
    }
    bytes.append(reinterpret_cast<const char*>(&id), width);
  }
  if (bytes.size() / width <= kMaxTokens) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "there are more than ", kMaxTokens, " tokens. Run `worker tokenize`, and use data.tokens."));
}

absl::StatusOr<Text> ReadText(const v1::JobSpec& spec, const DataContext& context,
                              const std::string& name, Tokenizer& tokenizer,
                              std::vector<std::string>& notes) {
  const v1::Data::Text& settings = spec.data().text();
  ASSIGN_OR_RETURN(const Path path, context.ResolveForShard(name));
  // Opening a pipe would wait for ever.
  if (std::error_code missing; Exists(path) && !std::filesystem::is_regular_file(path, missing)) {
    return absl::InvalidArgumentError(path.string() + " is not a file of text.");
  }
  DocumentOptions options;
  // The format follows the job's name for the file, as a link may lead to a file without an
  // extension.
  ASSIGN_OR_RETURN(options.format, ChooseFormat(settings.format(), name));
  options.columns.assign(settings.columns().begin(), settings.columns().end());
  options.note = [&](std::string note) { notes.push_back(std::move(note)); };
  options.header = settings.header();
  options.columns_setting = "data.text.columns";
  const auto bytes = std::make_shared<std::string>();
  const size_t width = VocabularyOf(spec) > 1 << 16 ? 4 : 2;
  bool between_documents = false;
  std::vector<uint32_t> ids;
  RETURN_IF_ERROR(ReadDocuments(path, options, [&](const Passage& passage) -> absl::Status {
    context.tick();
    ids.clear();
    if (std::exchange(between_documents, passage.ends_document)) {
      ASSIGN_OR_RETURN(ids.emplace_back(), tokenizer.EndOfText());
    }
    RETURN_IF_ERROR(tokenizer.Encode(passage.text, passage.ends_document, ids));
    return Append(ids, VocabularyOf(spec), width, *bytes);
  }));
  const size_t tokens = bytes->size() / width;
  if (tokens <= spec.data().sequence_length()) {
    return absl::InvalidArgumentError(absl::StrCat(
        path.string(), " gives ", Counted(tokens, "token"), ", and one sample needs ",
        spec.data().sequence_length() + 1, ". Add text, or lower data.sequence_length."));
  }
  bytes->shrink_to_fit();
  Text text;
  text.Append({bytes, bytes->data()}, tokens, width, Crc32(*bytes));
  return text;
}

}  // namespace

absl::StatusOr<Dataset> LoadText(const v1::JobSpec& spec, const DataContext& context) {
  const v1::Data::Text& settings = spec.data().text();
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Load(context.pretrained));
  std::vector<std::string> notes;
  ASSIGN_OR_RETURN(const Text train, ReadText(spec, context, settings.path(), tokenizer, notes));
  Dataset data = AsTrainingText(spec, train);
  if (settings.has_test_path()) {
    ASSIGN_OR_RETURN(const Text test,
                     ReadText(spec, context, settings.test_path(), tokenizer, notes));
    data.test = AllSequences(spec, test);
  } else {
    RETURN_IF_ERROR(HoldOut(spec, context, data));
  }
  data.found.mutable_notes()->Assign(notes.begin(), notes.end());
  return data;
}

}  // namespace regatta
