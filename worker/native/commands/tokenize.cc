#include "worker/native/commands/tokenize.h"

#include <iostream>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/json/document.h"
#include "worker/native/huggingface/cache.h"
#include "worker/native/text/deal.h"
#include "worker/native/text/documents.h"
#include "worker/native/text/token_folder.h"
#include "worker/native/text/tokenizer.h"

namespace regatta {
namespace {

constexpr uint32_t kMaxClients = 1024;

struct TokenizeFlags {
  std::string file;
  std::string model;
  std::string revision;
  std::string out;
  std::string format = "auto";
  std::vector<std::string> columns;
  bool no_header = false;
  std::string by;
  std::optional<uint32_t> clients;
  double valid = 0.1;
  double test = 0.1;
  std::optional<uint32_t> seed;
  std::string dtype;
};

absl::Status CheckFlags(const TokenizeFlags& flags) {
  const auto bad = [](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat(parts...));
  };
  if (flags.model.empty()) return bad("--model is required: a repository or a model's folder.");
  if (flags.out.empty()) return bad("--out is required: the folder for the token files.");
  if (flags.clients && !flags.by.empty()) return bad("--by decides the clients. Drop --clients.");
  if (flags.clients == 0U || flags.clients > kMaxClients) {
    return bad("--clients must be from 1 to ", kMaxClients, ".");
  }
  const bool shares = flags.valid >= 0 && flags.test >= 0 && flags.valid + flags.test < 1;
  if (!shares) return bad("--valid and --test are shares: at least 0, and together below 1.");
  if (!flags.dtype.empty() && flags.dtype != "uint16" && flags.dtype != "uint32") {
    return bad("--dtype must be uint16 or uint32.");
  }
  return absl::OkStatus();
}

// As in transformers, a folder comes before a repository of the same name.
absl::StatusOr<Path> FindModel(const TokenizeFlags& flags) {
  if (std::error_code absent; std::filesystem::is_directory(flags.model, absent)) {
    if (flags.revision.empty()) return Path(flags.model);
    return absl::InvalidArgumentError("--revision is for a repository, and --model is a folder.");
  }
  if (flags.model.starts_with('/') || flags.model.starts_with('.') || Exists(flags.model)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--model: ", flags.model, " is not a folder. Name the one with config.json."));
  }
  return FetchFromHub(flags.model, flags.revision, Wanted::kTokenizer, [] {});
}

absl::StatusOr<std::string> ChooseDtype(const TokenizeFlags& flags, const Tokenizer& tokenizer) {
  const bool wide = tokenizer.size() > 1 << 16;
  if (flags.dtype.empty()) return wide || tokenizer.model_type() == "llama" ? "uint32" : "uint16";
  if (!wide || flags.dtype == "uint32") return flags.dtype;
  return absl::InvalidArgumentError(absl::StrCat("--dtype: the tokenizer's ", tokenizer.size(),
                                                 " ids do not fit in uint16. Use uint32."));
}

// Values that look alike may be meant to differ, so each stays a client of its own.
void WarnOfLookalikes(const DocumentsByLabel& documents) {
  std::map<std::string, std::string_view> seen;
  for (const auto& [label, spans] : documents) {
    const auto [first, fresh] = seen.emplace(LookalikeKey(absl::StripSuffix(label, ".")), label);
    if (fresh) continue;
    std::cerr << "warning: the values " << Quoted(first->second) << " and " << Quoted(label)
              << " look alike, but make two clients. If they are one, spell them the same.\n";
  }
}

absl::StatusOr<std::vector<ClientShare>> EncodeAndDeal(const TokenizeFlags& flags,
                                                       const DocumentOptions& options,
                                                       Tokenizer& tokenizer, TokenFolder& folder) {
  DocumentsByLabel documents;
  std::vector<uint32_t> ids;
  RETURN_IF_ERROR(ReadDocuments(flags.file, options, [&](const Passage& passage) -> absl::Status {
    if (!flags.by.empty() && passage.label.empty()) {
      return absl::InvalidArgumentError("--by has no value here. Give it one, or remove the row.");
    }
    ids.clear();
    RETURN_IF_ERROR(tokenizer.Encode(passage.text, passage.ends_document, ids));
    documents[std::string(passage.label)].push_back({folder.tokens(), ids.size()});
    if (documents.size() <= kMaxClients) return folder.Append(ids);
    return absl::InvalidArgumentError(absl::StrCat("--by has more than ", kMaxClients,
                                                   " different values. Choose another column."));
  }));
  if (folder.tokens() == 0) return absl::InvalidArgumentError(flags.file + " has no text.");
  WarnOfLookalikes(documents);
  const DealOptions deal{flags.by.empty() ? flags.clients.value_or(1) : 0, flags.valid, flags.test,
                         flags.seed.value_or(0)};
  return options.format == TextFormat::kText ? DealRuns(folder.tokens(), deal)
                                             : DealDocuments(documents, deal);
}

// Writes each client's token files, and returns the clients' entries for kClientsFile.
absl::StatusOr<Json> WriteClients(const std::vector<ClientShare>& clients,
                                  const Tokenizer& tokenizer, TokenFolder& folder) {
  Json entries = Json::array();
  for (size_t i = 0; i < clients.size(); ++i) {
    Json entry = {{"client", i}};
    if (!clients[i].label.empty()) entry["value"] = clients[i].label;
    for (size_t split = 0; split < kSplitNames.size(); ++split) {
      const std::vector<TokenSpan>& spans = clients[i].splits[split];
      ASSIGN_OR_RETURN(const uint32_t separator, spans.size() > 1 ? tokenizer.EndOfText() : 0U);
      const std::string name = absl::StrCat(kSplitNames[split], "_", i, ".bin");
      ASSIGN_OR_RETURN(entry["tokens"][kSplitNames[split]],
                       spans.empty() ? 0UL : folder.Write(name, spans, separator));
    }
    entries.push_back(std::move(entry));
  }
  return entries;
}

void Report(const Path& destination, const std::string& dtype, const Json& clients) {
  const auto row = [](const auto& client, const auto& train, const auto& valid, const auto& test,
                      const std::string& value) {
    std::cout << absl::StrFormat("%6s %12s %12s %12s", client, train, valid, test)
              << (value.empty() ? "" : "  ") << Printable(value, 60) << '\n';
  };
  std::cout << "Tokens in " << Printable(destination.string()) << ":\n";
  row("client", "train", "valid", "test", clients[0].contains("value") ? "value" : "");
  for (const Json& client : clients) {
    const Json& tokens = client["tokens"];
    row(client["client"].dump(), tokens["train"].dump(), tokens["valid"].dump(),
        tokens["test"].dump(), client.value("value", ""));
  }
  const Path whole = std::filesystem::absolute(destination).lexically_normal();
  const Path data_dir = whole.parent_path().parent_path();
  const bool several = clients.size() > 1;
  std::cout << absl::StrFormat(
      "\nIn a job whose data folder is %s:\n"
      R"(  "data": {"tokens": {"path": %s, "dtype": "%s"}%s)"
      "\n",
      Printable(data_dir.string()), PrintDocument(whole.lexically_relative(data_dir).string(), -1),
      dtype,
      several ? absl::StrFormat(R"(, "partition": {"local": {}}},%s  "workers": {"count": %d})",
                                "\n", clients.size())
              : "}");
}

absl::Status RunTokenize(const TokenizeFlags& flags) {
  RETURN_IF_ERROR(CheckFlags(flags));
  ASSIGN_OR_RETURN(const TextFormat format, ChooseFormat(flags.format, flags.file));
  DocumentOptions options{format, flags.columns, !flags.no_header, flags.by, "--column"};
  options.note = [](const std::string& text) { std::cerr << "note: " << text << '\n'; };
  ASSIGN_OR_RETURN(const Path model, FindModel(flags));
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Load(model));
  ASSIGN_OR_RETURN(const std::string dtype, ChooseDtype(flags, tokenizer));
  ASSIGN_OR_RETURN(TokenFolder folder, TokenFolder::Start(flags.out, dtype == "uint16" ? 2 : 4));
  ASSIGN_OR_RETURN(const auto shares, EncodeAndDeal(flags, options, tokenizer, folder));
  ASSIGN_OR_RETURN(const Json clients, WriteClients(shares, tokenizer, folder));
  const Path destination = Path(flags.out) / absl::StrCat(shares.size());
  Json summary = {{"model", flags.model}, {"dtype", dtype}};
  if (!flags.by.empty()) summary["by"] = flags.by;
  summary["clients"] = clients;
  RETURN_IF_ERROR(folder.Finish(destination, PrintDocument(summary, 2) + "\n"));
  Report(destination, dtype, clients);
  return absl::OkStatus();
}

}  // namespace

int Tokenize(int argc, char** argv) {
  TokenizeFlags flags;
  Command command(
      "worker tokenize", "Turns text into token files for N clients, in the folder OUT/N.",
      "  worker tokenize book.txt --model distilbert/distilgpt2 --out book_tokens\n"
      "  worker tokenize news.csv --model models/llama --column body --by topic --out news_tokens");
  command.Add("file", &flags.file, "Plain text, JSON Lines, a JSON array or CSV")
      .Add("--model", &flags.model, "A Hugging Face repository, or a model's folder (required)")
      .Add("--out", &flags.out, "The folder to write in (required)")
      .Add("--revision", &flags.revision, "The repository's branch, tag or commit (default: main)")
      .Add("--format", &flags.format, "text, jsonl or csv; auto goes by the extension")
      .Add("--column", &flags.columns,
           "A key, or a column by name or number from 1; may be repeated (default: text)")
      .Add("--no-header", &flags.no_header, "The CSV file has no line of names")
      .Add("--by", &flags.by, "Make one client for each value of this column")
      .Add("--clients", &flags.clients, "Or deal the text evenly to so many (default: 1)")
      .Add("--valid", &flags.valid, "The share of each client's text for validation")
      .Add("--test", &flags.test, "The share for testing")
      .Add("--seed", &flags.seed, "Chooses the documents of those shares (default: 0)")
      .Add("--dtype", &flags.dtype,
           "uint16 or uint32 (default: uint32 for Llama or a large vocabulary)");
  return command.Run(argc, argv, [&] { return ExitCode(RunTokenize(flags)); });
}

}  // namespace regatta
