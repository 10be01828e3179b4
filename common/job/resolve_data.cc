#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/readings.h"
#include "common/job/resolve_parts.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr double kMaxImageSide = 8192;
constexpr double kMaxLoaderThreads = 256;
constexpr double kPretrainedSequence = 128;
constexpr double kMaxSyntheticValues = 1 << 30;

void ResolveSynthetic(const Section& synthetic, const v1::JobSpec& job) {
  double values = synthetic.Number("samples", 1000, {.low = 2, .high = kCount.high});
  if (IsLanguageModel(job)) {
    for (const char* name : {"shape", "classes"}) {
      synthetic.Require(!synthetic.Has(name), name,
                        "a language model takes data.sequence_length and its vocab_size instead.");
    }
    synthetic.Require(values * job.data().sequence_length() <= kMaxSyntheticValues, "",
                      "would take more than 4 GiB. Use fewer samples.");
    return;
  }
  synthetic.Numbers("shape", {1, 28, 28}, kSize);
  synthetic.Number("classes", 10, {.low = 2, .high = 1 << 16});
  const auto& shape = job.data().synthetic().shape();
  synthetic.Require(shape.size() <= 8, "shape", "may have at most 8 dimensions.");
  for (const uint32_t size : shape) values *= size;
  synthetic.Require(values <= kMaxSyntheticValues, "",
                    "would take more than 4 GiB. Use fewer samples or a smaller shape.");
  if (job.model().has_cnn()) {
    synthetic.Require(shape.size() == 3 && shape[1] >= 4 && shape[2] >= 4, "shape",
                      "the cnn takes [channels, height, width], at least 4 by 4.");
  }
  synthetic.Require(shape.size() == 3 || !job.model().has_resnet50(), "shape",
                    "resnet50 takes [channels, height, width].");
}

void ResolveNormalize(const Section& normalize, const v1::Data& data) {
  normalize.Numbers("mean", {0}, kFinite);
  normalize.Numbers("std", {1}, kPositive);
  // For these sources, only a worker knows the number of channels.
  if (data.has_hdf5() || data.has_image_folder() || data.has_sample_folder()) return;
  const auto& shape = data.synthetic().shape();
  const int channels = shape.empty() ? 1 : static_cast<int>(shape[0]);
  const auto check = [&](std::string_view name, int size) {
    normalize.Require(size == 1 || size == channels, name,
                      absl::StrCat("has ", size, " values, but the data has ",
                                   Counted(channels, "channel"), "."));
  };
  check("mean", data.normalize().mean_size());
  check("std", data.normalize().std_size());
}

template <typename Settings>
void CheckPaths(const Section& source, const Settings& settings, const v1::JobSpec& job) {
  CheckDataPath(source, "path", settings.path(), job);
  if (settings.has_test_path()) CheckDataPath(source, "test_path", settings.test_path(), job);
}

void ResolveTokens(const Section& tokens, const v1::JobSpec& job) {
  tokens.Require(IsLanguageModel(job), "", "only a language model, such as gpt2, takes tokens.");
  CheckPaths(tokens, job.data().tokens(), job);
  const bool wide = job.model().has_llama() || VocabularyOf(job) > 1 << 16;
  tokens.Default("dtype", wide ? "uint32" : "uint16");
  tokens.Word("dtype", {"uint16", "uint32", "uint8", "int32", "int64"});
}

void ResolveText(const Section& text, const v1::JobSpec& job) {
  const v1::Data::Text& settings = job.data().text();
  text.Require(job.model().has_pretrained(), "",
               "it takes the tokenizer of model.pretrained. Without one, read the file as tokens "
               "of dtype uint8.");
  CheckPaths(text, settings, job);
  text.Word("format", {"auto", "text", "jsonl", "csv"});
  for (const std::string& column : settings.columns()) text.Text("columns", column, kMaxPathBytes);
  text.Flag("header", true);
}

void ResolveCsv(const Section& csv, const v1::JobSpec& job) {
  const v1::Data::Csv& settings = job.data().csv();
  CheckPaths(csv, settings, job);
  csv.Require(!job.model().has_cnn() && !job.model().has_resnet50(), "",
              "this model takes images. Use mlp or torchscript.");
  csv.Require(csv.Has("label"), "label", "is needed: the column to predict.");
  csv.Text("label", settings.label(), kMaxPathBytes);
  csv.Default("label_kind", job.loss() == "mse" ? "number" : "class");
  csv.Word("label_kind", {"class", "number"});
  const bool number = settings.label_kind() == "number";
  csv.Require(!number || job.loss() == "mse" || job.loss() == "model", "label_kind",
              R"(a number needs "loss": "mse".)");
  if (number) csv.Forbid({"classes", "label_map"}, "the label is a number. Remove it.");
  csv.Require(!csv.Has("features") || !csv.Has("ignore"), "ignore",
              "the job also has features, which lists every column that is used. Remove ignore, "
              "and take its columns out of features.");
  for (const auto& [column, list] : settings.categories()) {
    for (const google::protobuf::Value& category : list.values()) {
      csv.Require(category.has_string_value() || category.has_number_value(), "categories",
                  "each must be text or a number.");
    }
  }
  for (const auto& [column, texts] : settings.replace()) {
    for (const auto& [cell, text] : texts.fields())
      csv.Require(text.has_string_value(), "replace", "each replacement must be text.");
  }
  csv.Word("decimal", {"auto", "point", "comma"});
}

void ResolveHdf5(const Section& hdf5, const v1::JobSpec& job) {
  const v1::Data::Hdf5& settings = job.data().hdf5();
  CheckPaths(hdf5, settings, job);
  hdf5.Default("inputs", "x");
  hdf5.Default("labels", "y");
  hdf5.Text("inputs", settings.inputs(), kMaxPathBytes);
  hdf5.Text("labels", settings.labels(), kMaxPathBytes);
  if (!settings.has_test_inputs() && !settings.has_test_labels()) return;
  hdf5.Require(settings.has_test_inputs() && settings.has_test_labels(), "",
               "test_inputs and test_labels go together. Give both.");
  hdf5.Text("test_inputs", settings.test_inputs(), kMaxPathBytes);
  hdf5.Text("test_labels", settings.test_labels(), kMaxPathBytes);
}

void CheckDeclaredClasses(const Section& source, const v1::JobSpec& job) {
  const std::vector<std::string> classes = DeclaredClasses(job);
  source.Require(classes.size() != 1, "classes", "needs at least two.");
  std::set<std::string_view> seen;
  for (const std::string& name : classes) {
    source.Text("classes", name, kMaxPathBytes);
    source.Require(seen.insert(name).second, "classes", Quoted(name) + " appears twice.");
  }
  for (const auto& [label, name] : LabelMapOf(job)) {
    source.Require(name.empty() || classes.empty() || seen.contains(name), "label_map",
                   Quoted(name) + " is not in classes. Add it there.");
  }
}

void ResolveImageFolder(const Section& folder, const v1::JobSpec& job) {
  const v1::Data::ImageFolder& settings = job.data().image_folder();
  CheckPaths(folder, settings, job);
  for (const char* name : {"resize", "crop"}) folder.Check(name, {.low = 1, .high = kMaxImageSide});
  if (settings.has_resize())
    folder.Number("crop", settings.resize(),
                  {.low = 1, .high = static_cast<double>(settings.resize())});
  folder.Flag("flip", false);
  folder.Flag("grayscale", false);
}

void ResolveStreamed(const Section& data, const std::string& kind, const v1::JobSpec& job) {
  const Section source = data.Enter(kind);
  if (kind == "csv") {
    ResolveCsv(source, job);
    data.Forbid({"normalize"}, "a table's numbers are standardised already. Remove it.");
  }
  if (kind == "image_folder") ResolveImageFolder(source, job);
  if (kind == "sample_folder") CheckPaths(source, job.data().sample_folder(), job);
  if (kind == "hdf5") ResolveHdf5(source, job);
  if (kind == "hdf5" || kind == "sample_folder") source.Check("divide_by", kPositive);
  // A row of a table takes less time to read than a thread to start.
  data.Number("loader_threads", kind == "csv" ? 0 : 2, {.high = kMaxLoaderThreads});
}

void ResolveExternalData(const Section& data, const v1::JobSpec& job) {
  for (const std::string& name : data.Given()) {
    data.Require(name == "partition" || name == "limit", name,
                 "the workers of an external model bring their own data. Remove it.");
  }
  data.Require(!job.data().partition().has_dirichlet(), "partition",
               "an external model's classes are not known, so it has no dirichlet shards.");
}

void ResolveSequences(const Section& data, const v1::JobSpec& job) {
  data.Require(job.data().has_tokens() || job.data().has_text() || job.data().has_synthetic(), "",
               "a language model takes tokens, text or synthetic data.");
  if (const uint32_t positions = PositionsOf(job); positions == 0) {
    data.Number("sequence_length", kPretrainedSequence, kSize);
  } else {
    data.Require(data.Number("sequence_length", positions, kSize) <= positions, "sequence_length",
                 absl::StrCat("must be at most the model's ",
                              job.model().has_gpt2() ? "n_positions" : "max_position_embeddings",
                              ", which is ", positions, "."));
  }
  data.Require(!data.Has("normalize"), "normalize", "tokens are not normalised. Remove it.");
  data.Require(!job.data().partition().has_dirichlet(), "partition",
               "text has no classes for dirichlet to split. Use local files.");
}

}  // namespace

void CheckDataPath(const Section& source, std::string_view name, const std::string& path,
                   const v1::JobSpec& job) {
  source.Text(name, path, kMaxPathBytes);
  source.Require(IsLocal(job) || !absl::StrContains(path, kShardPlaceholder), name,
                 R"({shard} needs "partition": {"local": {}}.)");
}

void ResolveData(const Section& data, const v1::JobSpec& job) {
  if (job.model().has_external()) ResolveExternalData(data, job);
  const std::string kind = RunsUserCode(job) ? "" : data.Choose();
  data.Require(kind != "dataset", kind, "only model.huggingface reads it. Use data.text.");
  const Section partition = data.Enter("partition");
  if (partition.Choose("strided") == "dirichlet") {
    partition.Enter("dirichlet").Number("alpha", 0.5, {.low = 1e-6, .high = 1e9});
  }
  if (IsLanguageModel(job)) ResolveSequences(data, job);
  if (kind == "builtin") data.Word("builtin", {"mnist", "fashion_mnist"});
  if (kind == "synthetic") ResolveSynthetic(data.Enter(kind), job);
  if (kind == "idx") CheckDataPath(data.Enter(kind), "path", job.data().idx().path(), job);
  if (kind == "tokens") ResolveTokens(data.Enter(kind), job);
  if (kind == "text") ResolveText(data.Enter(kind), job);
  if (IsStreamed(job)) ResolveStreamed(data, kind, job);
  if (IsStreamed(job) || kind == "idx") CheckDeclaredClasses(data.Enter(kind), job);
  data.Require(IsStreamed(job) || !data.Has("loader_threads"), "loader_threads",
               "this data is in memory, or mapped into it. Remove it.");
  data.Require(
      IsLanguageModel(job) || job.model().has_huggingface() || !data.Has("sequence_length"),
      "sequence_length", "only a language model takes sequences. Remove it.");
  if (data.Has("normalize")) ResolveNormalize(data.Enter("normalize"), job.data());
  data.Check("limit", {.low = 1});
}

}  // namespace regatta
