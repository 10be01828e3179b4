#include "worker/native/commands/merge.h"

#include <cmath>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/results/model_files.h"
#include "common/tensor/splice.h"
#include "worker/native/pretrained/companions.h"
#include "worker/native/pretrained/config.h"
#include "worker/native/pretrained/weights.h"

namespace regatta {
namespace {

struct MergeFlags {
  std::string results;
  std::string out;
  std::string base;
  std::string data_dir = ".";
};

absl::StatusOr<std::vector<double>> ReadValues(TensorReader& file, size_t tensor, size_t count) {
  const DType dtype = file.layout()[tensor].dtype;
  std::string bytes(count * ElementSize(dtype), '\0');
  RETURN_IF_ERROR(file.Read(tensor, bytes).status());
  std::vector<double> values(count);
  Widen(dtype, bytes, values);
  return values;
}

// The LoRA adapters in a results folder. The change to each weight is scale * B * A.
class Adapters {
 public:
  static absl::StatusOr<Adapters> Open(const Path& folder) {
    if (!Exists(folder / kAdapterConfigFile)) {
      return absl::InvalidArgumentError(absl::StrCat(
          folder.string(), " has no ", kAdapterConfigFile,
          ". Name the results of a job with one expert, or under personalized a client's folder."));
    }
    ASSIGN_OR_RETURN(Json config, ReadSettingsFile(folder / kAdapterConfigFile));
    if (!config["r"].is_number_unsigned() || !config["lora_alpha"].is_number() ||
        !config["base_model_name_or_path"].is_string()) {
      return absl::InvalidArgumentError((folder / kAdapterConfigFile).string() +
                                        " lacks r, lora_alpha or base_model_name_or_path.");
    }
    if (!config["alpha_pattern"].empty() || !config["rank_pattern"].empty() ||
        !config["modules_to_save"].empty() || config["use_dora"] == true) {
      return absl::InvalidArgumentError(
          "this adapter is more than a plain LoRA. Use PEFT's merge_and_unload.");
    }
    // Adapters that other tools wrote may have settings that this code does not know.
    absl::StatusOr<TensorReader> file = TensorReader::OpenStored(folder / kAdapterFile);
    RETURN_IF_ERROR(
        Prefixed("only an intact adapter that Regatta wrote can be merged", file.status()));
    return Adapters(std::move(config), *std::move(file));
  }

  v1::Pretrained Base() {
    v1::Pretrained source;
    *(config_["revision"].is_string() ? source.mutable_hub() : source.mutable_path()) =
        config_["base_model_name_or_path"];
    if (source.has_hub()) source.set_revision(config_["revision"].get<std::string>());
    return source;
  }

  bool AllUsed() const { return 2 * used_ == file_.layout().size(); }

  // Writes the base's tensor with its change, a row at a time.
  absl::Status WriteMerged(TensorReader& base, size_t tensor, TensorWriter& writer, size_t place) {
    const TensorInfo& info = base.layout()[tensor];
    ASSIGN_OR_RETURN(const Change change, ChangeOf(info));
    const uint64_t width = info.shape.empty() ? 1 : info.shape.back();
    std::string bytes(width * sizeof(float), '\0');
    for (uint64_t row = 0; row * width < info.Elements(); ++row) {
      ASSIGN_OR_RETURN(std::vector<double> values, ReadValues(base, tensor, width));
      for (uint64_t k = 0; k < change.rank; ++k) {
        const double factor = change.rows[row * change.rank + k];
        for (uint64_t i = 0; i < width; ++i) values[i] += factor * change.columns[k * width + i];
      }
      Narrow(DType::kF32, values, bytes);
      RETURN_IF_ERROR(writer.Append(place, bytes));
    }
    return absl::OkStatus();
  }

 private:
  // The change to a weight is the product rows[height][rank] * columns[rank][width], laid out as
  // the weight is in its file.
  struct Change {
    uint64_t rank = 0;
    std::vector<double> rows;
    std::vector<double> columns;
  };

  Adapters(Json config, TensorReader file) : config_(std::move(config)), file_(std::move(file)) {}

  static std::vector<double> Transposed(const std::vector<double>& values, uint64_t height) {
    std::vector<double> turned(values.size());
    const uint64_t width = values.size() / height;
    for (size_t i = 0; i < values.size(); ++i) turned[i % width * height + i / width] = values[i];
    return turned;
  }

  absl::StatusOr<Change> ChangeOf(const TensorInfo& weight) {
    const std::string_view layer = absl::StripSuffix(weight.name, ".weight");
    for (const std::string_view body : {"", "transformer.", "model."}) {
      const auto a = file_.Find(absl::StrCat(kPeftPrefix, body, layer, kFactorA));
      const auto b = file_.Find(absl::StrCat(kPeftPrefix, body, layer, kFactorB));
      if (a && b) return Multiply(weight, *a, *b);
    }
    return Change();
  }

  absl::StatusOr<Change> Multiply(const TensorInfo& weight, size_t a, size_t b) {
    const uint64_t rank = config_["r"];
    const bool turned = config_["fan_in_fan_out"] == true;
    using Shape = std::vector<uint64_t>;
    const Shape shape = weight.shape.size() == 2 ? weight.shape : Shape{0, 0};
    const uint64_t outputs = shape[turned ? 1 : 0];
    if (file_.layout()[a].shape != Shape{rank, shape[turned ? 0 : 1]} ||
        file_.layout()[b].shape != Shape{outputs, rank}) {
      return absl::InvalidArgumentError("the adapter does not fit the base's tensor " +
                                        Quoted(weight.name) + ". Check --base.");
    }
    ASSIGN_OR_RETURN(std::vector<double> down, ReadValues(file_, a, file_.layout()[a].Elements()));
    ASSIGN_OR_RETURN(std::vector<double> up, ReadValues(file_, b, file_.layout()[b].Elements()));
    const auto divisor = static_cast<double>(rank);
    const double scale = config_["lora_alpha"].get<double>() /
                         (config_["use_rslora"] == true ? std::sqrt(divisor) : divisor);
    for (double& value : up) value *= scale;
    ++used_;
    return turned ? Change{rank, Transposed(down, rank), Transposed(up, outputs)}
                  : Change{rank, up, down};
  }

  Json config_;
  TensorReader file_;
  size_t used_ = 0;
};

// Checks that `base` is the model that the adapter was trained on. Results of earlier releases do
// not record their base, so any base that fits is taken.
absl::Status CheckBase(const Path& results, const Path& base) {
  if (!Exists(results / kBaseFile)) return absl::OkStatus();
  ASSIGN_OR_RETURN(Json record, ReadSettingsFile(results / kBaseFile));
  ASSIGN_OR_RETURN(std::vector<TensorReader> files, OpenWeightFiles(base));
  ASSIGN_OR_RETURN(const uint32_t digest, DigestOfWeights(files));
  if (record["digest"] == DigestText(digest)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      base.string(), " is not the model that the adapter was trained on: its digest is \"",
      DigestText(digest), "\", but ", (results / kBaseFile).string(), " has ",
      Printable(record["digest"].dump(), 60),
      ". Say where that model is with --base or --data-dir."));
}

// Writes the merged weights in float32, since a narrower type would round much of a small change
// away.
absl::Status WriteWeights(Adapters& adapters, const Path& base, const Path& path) {
  ASSIGN_OR_RETURN(std::vector<TensorReader> files, OpenWeightFiles(base));
  Layout layout;
  for (const TensorReader& file : files)
    layout.insert(layout.end(), file.layout().begin(), file.layout().end());
  for (TensorInfo& tensor : layout) {
    if (IsFloating(tensor.dtype)) tensor.dtype = DType::kF32;
  }
  RETURN_IF_ERROR(Prefixed(base.string(), CheckLayout(layout)));
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, layout));
  for (size_t place = 0; TensorReader& file : files) {
    for (size_t i = 0; i < file.layout().size(); ++i, ++place) {
      RETURN_IF_ERROR(IsFloating(layout[place].dtype) ? adapters.WriteMerged(file, i, writer, place)
                                                      : CopyTensor(file, i, writer, place));
    }
  }
  if (!adapters.AllUsed())
    return absl::InvalidArgumentError(base.string() +
                                      " lacks layers that the adapter has. Check --base.");
  return writer.Finish().status();
}

absl::Status WriteDescriptions(const Path& base, const Path& folder) {
  ASSIGN_OR_RETURN(const Attachments files, ReadCompanions(base, {}));
  RETURN_IF_ERROR(WriteWholeFile(folder / kConfigFile, files.at(AttachmentFor(kConfigFile))));
  return WriteCompanions(files, folder);
}

absl::Status RunMerge(const MergeFlags& flags) {
  if (flags.out.empty()) return absl::InvalidArgumentError("merge needs --out DIR.");
  const Path out = (std::filesystem::absolute(flags.out) / "").parent_path();
  if (std::error_code error; Exists(out) && !(std::filesystem::is_directory(out, error) &&
                                              std::filesystem::is_empty(out, error))) {
    return absl::InvalidArgumentError("--out: " + flags.out +
                                      " is not an empty folder. Choose another.");
  }
  ASSIGN_OR_RETURN(Adapters adapters, Adapters::Open(flags.results));
  v1::Pretrained source = adapters.Base();
  if (!flags.base.empty()) source.set_path(std::filesystem::absolute(flags.base));
  const absl::StatusOr<Path> base = LocatePretrained(
      source, {.data_dir = flags.data_dir, .allow_any_path = true, .cache_dir = {}, .mirror = {}});
  RETURN_IF_ERROR(Prefixed("the pretrained model (see --base and --data-dir)", base.status()));
  RETURN_IF_ERROR(CheckBase(flags.results, *base));
  const ScratchPath staging(out.string() + ".merging");
  Discard(staging.path());
  RETURN_IF_ERROR(MakeFolders(staging.path()));
  RETURN_IF_ERROR(WriteWeights(adapters, *base, staging.path() / kModelFile));
  RETURN_IF_ERROR(WriteDescriptions(*base, staging.path()));
  RETURN_IF_ERROR(Sync(staging.path() / kModelFile));
  RETURN_IF_ERROR(Publish(staging.path(), out));
  std::cout << "Model: " << flags.out << ", for from_pretrained\n";
  return absl::OkStatus();
}

}  // namespace

int Merge(int argc, char** argv) {
  MergeFlags flags;
  Command command("worker merge",
                  "Adds a job's adapter to its pretrained weights, for from_pretrained.",
                  "  worker merge runs/notes --out notes-model\n"
                  "  worker merge runs/news/client_0 --out sports-model");
  command.Add("results", &flags.results, "The folder with adapter_config.json")
      .Add("--out", &flags.out, "A new folder for the model")
      .Add("--base", &flags.base, "The pretrained model's folder (default: the job's)")
      .AddSetting("--data-dir", &flags.data_dir, "Where the job's pretrained.path starts");
  return command.Run(argc, argv, [&] { return ExitCode(RunMerge(flags)); });
}

}  // namespace regatta
