#include "worker/native/training/trained_model.h"

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/job/job_file.h"
#include "common/job/traits.h"
#include "common/results/module_file.h"
#include "common/results/preprocess_file.h"
#include "common/results/results.h"
#include "worker/native/training/bundle.h"

namespace regatta {
namespace {

absl::StatusOr<v1::DataSummary> ReadEncoding(const v1::JobSpec& spec, const Path& path) {
  // Results of data format 0 have no file that describes synthetic data.
  if (v1::DataSummary data; spec.data().has_synthetic() && !Exists(path)) {
    *data.mutable_shape() = spec.data().synthetic().shape();
    data.set_classes(spec.data().synthetic().classes());
    return data;
  }
  ASSIGN_OR_RETURN(const std::string text, ReadPreprocessFile(path));
  ASSIGN_OR_RETURN(Description description, ParseDescription(text));
  return std::move(description.data);
}

}  // namespace

absl::StatusOr<TrainedModel> LoadTrainedModel(const Path& folder,
                                              const internal::TrainerConfig& config) {
  const Path results = Exists(folder / kJobFile) ? folder : folder / "..";
  if (!Exists(folder / kModelFile) || !Exists(results / kJobFile)) {
    return absl::InvalidArgumentError(
        folder.string() +
        " has no model with its job.json. Name a folder that run, download or launch wrote, or "
        "under personalized a client's in it.");
  }
  TrainedModel model;
  v1::JobSpec& spec = model.spec;
  ASSIGN_OR_RETURN(spec, LoadJobFile(results / kJobFile, {}));
  if (IsLanguageModel(spec) || RunsUserCode(spec)) {
    return absl::InvalidArgumentError(
        absl::StrCat("predict is for cnn, mlp, resnet50 and torchscript. ",
                     IsLanguageModel(spec) || IsFineTune(spec)
                         ? "In Python, regatta.load gives this model, and that has `generate`."
                         : "Load model.pt into the module that your own code makes."));
  }
  ASSIGN_OR_RETURN(model.data, ReadEncoding(spec, results / kPreprocessFile));
  std::string module;
  if (spec.model().has_torchscript()) {
    // Earlier releases wrote one module for all the clients.
    Path path = Exists(folder / kModuleFile) ? folder / kModuleFile : results / kModuleFile;
    if (Exists(folder / kPackedModuleFile)) path = folder / kPackedModuleFile;
    if (!config.allow_torchscript()) {
      return absl::InvalidArgumentError(path.string() +
                                        " is code, which can read and write your files. Add "
                                        "--allow-torchscript if you trust it.");
    }
    ASSIGN_OR_RETURN(module, ReadWrittenModule(path));
  }
  // Nothing is sharded or trained here.
  spec.mutable_strategy()->mutable_single();
  spec.mutable_optimizer()->mutable_sgd()->Clear();
  spec.set_precision("fp32");
  spec.set_batch_size(spec.micro_batch_size());
  spec.mutable_data()->set_loader_threads(config.threads());
  ASSIGN_OR_RETURN(model.learner,
                   Learner::Create(spec, model.data, config.device(), {.module = module}));
  ASSIGN_OR_RETURN(TensorReader weights, TensorReader::OpenGiven(folder / kModelFile));
  RETURN_IF_ERROR(Prefixed((folder / kModelFile).string(),
                           LoadState(BundleOf(std::move(weights)), model.learner->model_state())));
  return model;
}

}  // namespace regatta
