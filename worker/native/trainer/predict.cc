#include "worker/native/trainer/predict.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <fstream>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/command_line.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/deal.h"
#include "common/job/encoding.h"
#include "regatta/internal/trainer.pb.h"
#include "worker/native/data/cells.h"
#include "worker/native/data/inputs.h"
#include "worker/native/training/loops.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/saved_sample.h"
#include "worker/native/training/state.h"
#include "worker/native/training/trained_model.h"

namespace regatta {
namespace {

// A spreadsheet runs a cell that starts like a formula, even in quotes. An apostrophe makes it
// text.
std::string Cell(std::string_view given) {
  std::string text = Printable(given, given.size() * 4);
  const bool formula = Trimmed(text).find_first_of("=+-@") == 0 && !ParseNumber(text, '.');
  if (formula) text.insert(0, "'");
  if (text.find_first_of("\",; ") == std::string::npos) return text;
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
}

// The output file's columns after the first, and their values.
class Columns {
 public:
  explicit Columns(const TrainedModel& model) : data_(model.data), loss_(model.spec.loss()) {}

  // From the model's outputs to what is written.
  at::Tensor Values(const at::Tensor& outputs) const {
    const bool binary = data_.targets() == 0 && outputs.size(1) == 1;
    if (binary) return at::cat({outputs.neg(), outputs}, 1).sigmoid();
    if (loss_ == "bce") return outputs.sigmoid();
    if (data_.targets() == 0 && loss_ != "mse") return outputs.softmax(1);
    return outputs;
  }

  std::string Header(size_t width) const {
    std::string line = data_.targets() == 0 ? ",prediction" : "";
    const bool shares = loss_ == "bce" || (data_.targets() == 0 && loss_ != "mse");
    for (size_t i = 0; i < width; ++i) {
      const char* kind = shares ? "probability" : data_.targets() == 0 ? "score" : "prediction";
      absl::StrAppend(&line, ",", Cell(width == 1 ? kind : absl::StrCat(kind, "_", NameOf(i))));
    }
    return line;
  }

  std::string Row(std::span<const float> values) const {
    std::string line = data_.targets() == 0
                           ? "," + Cell(NameOf(std::ranges::max_element(values) - values.begin()))
                           : "";
    const v1::Column& target = data_.table().target();
    for (const float value : values)
      absl::StrAppendFormat(&line, ",%.7g", value * SpreadOf(target) + target.mean());
    return line;
  }

 private:
  std::string NameOf(size_t label) const {
    return std::cmp_less(label, data_.class_names_size())
               ? data_.class_names(static_cast<int>(label)).spelling()
               : absl::StrCat(label);
  }

  const v1::DataSummary& data_;
  const std::string& loss_;
};

// Excel reads UTF-8 only after a byte order mark, which other readers are better off without.
bool NeedsMark(const v1::DataSummary& data, const Inputs& inputs) {
  const auto ascii = [](std::string_view text) {
    return std::ranges::all_of(text, absl::ascii_isascii);
  };
  return !std::ranges::all_of(inputs.names, ascii) ||
         !std::ranges::all_of(data.class_names(),
                              [&](const v1::ClassName& name) { return ascii(name.spelling()); });
}

// Whether the file is absent, empty, no regular file, or has the header that this command writes.
bool MayReplace(const Path& path) {
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return true;
  std::string start(64, '\0');
  std::ifstream file(path);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  std::string_view header = absl::StripPrefix(start, "\uFEFF");
  if (start.empty()) return file.eof();
  return (absl::ConsumePrefix(&header, "row,") || absl::ConsumePrefix(&header, "file,")) &&
         (header.starts_with("prediction") || header.starts_with("probability"));
}

absl::Status WritePredictions(TrainedModel& model, const Inputs& inputs, std::ostream& out) {
  const Columns columns(model);
  const auto predict = [&](const Selection& batch) -> absl::StatusOr<Learner::Score> {
    const at::Tensor outputs = model.learner->Predict(batch);
    const at::Tensor values = columns.Values(outputs.flatten(1)).to(at::kFloat).contiguous();
    for (int64_t i = 0; const uint32_t index : batch.indices) {
      if (std::ranges::all_of(FloatsOf(values[i++]),
                              [](float value) { return std::isfinite(value); }))
        continue;
      return absl::FailedPreconditionError(
          absl::StrCat("the model gives NaN or infinity for ",
                       inputs.names.empty() ? absl::StrCat("row ", index + 1) : inputs.names[index],
                       ". Look for huge values in it."));
    }
    if (batch.indices[0] == 0)
      out << (NeedsMark(model.data, inputs) ? "\uFEFF" : "")
          << (inputs.names.empty() ? "row" : "file") << columns.Header(values.size(1)) << '\n';
    for (int64_t i = 0; const uint32_t index : batch.indices) {
      out << (inputs.names.empty() ? absl::StrCat(index + 1) : Cell(inputs.names[index]))
          << columns.Row(FloatsOf(values[i++])) << '\n';
    }
    return Learner::Score();
  };
  const LoopControl control{.on_batch = [](double, absl::Duration) { return absl::OkStatus(); }};
  return Evaluate(*model.learner, {inputs.samples, MakeRange(0, inputs.samples.size()), predict},
                  control)
      .status();
}

absl::Status Run(const internal::PredictOrder& order) {
  const internal::TrainerConfig& config = order.config();
  if (std::error_code absent; std::filesystem::equivalent(order.input(), order.out(), absent)) {
    return absl::InvalidArgumentError("--out would replace --input. Choose another file.");
  }
  // /dev/stdout may lead to a file that the shell appends to.
  if (!order.out().starts_with("/dev/") && !MayReplace(order.out())) {
    return absl::InvalidArgumentError("--out would replace " + order.out() +
                                      ", which does not hold predictions. Choose another file.");
  }
  ASSIGN_OR_RETURN(TrainedModel model, LoadTrainedModel(order.results(), config));
  const DataContext context{.data_dir = ".",
                            .allow_any_path = true,
                            .cache_dir = config.cache_dir(),
                            .mirror = {},
                            .decode_sample = DecodeSample};
  ASSIGN_OR_RETURN(const Inputs inputs,
                   OpenInputs(order.input(), model.spec.data(), model.data, context));
  // A special file such as /dev/stdout cannot be replaced by a rename, so it is written directly.
  std::error_code absent;
  const bool direct =
      Exists(order.out()) && (!std::filesystem::is_regular_file(order.out(), absent) ||
                              std::filesystem::is_symlink(order.out(), absent));
  const ScratchPath fresh(absl::StrCat(order.out(), ".", absl::Hex(UniqueNumber())));
  std::ofstream out(direct ? Path(order.out()) : fresh.path());
  if (out) RETURN_IF_ERROR(WritePredictions(model, inputs, out));
  if (!out.flush()) return FileError(errno, "write", order.out());
  if (!direct) RETURN_IF_ERROR(Rename(fresh.path(), order.out()));
  std::cerr << "Wrote " << Counted(inputs.samples.size(), "prediction") << " to " << order.out()
            << ".\n";
  return absl::OkStatus();
}

}  // namespace

int RunPrediction(const char* descriptor) {
  internal::PredictOrder order;
  if (int fd = -1; !absl::SimpleAtoi(descriptor, &fd) || !order.ParseFromFileDescriptor(fd)) {
    return ExitCode(absl::InvalidArgumentError("only `worker predict` starts this program so."));
  }
  PrepareRuntime(static_cast<int>(order.config().threads()));
  return ExitCode(Catching([&] { return Run(order); }));
}

}  // namespace regatta
