#include "common/job/agreement.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/file.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/agree_on_classes.h"
#include "common/job/agree_on_table.h"
#include "common/job/class_weights.h"
#include "common/job/description.h"
#include "common/job/readings.h"
#include "common/job/traits.h"
#include "common/job/withheld_data.h"

namespace regatta {
namespace {

absl::Status CheckSamples(const v1::JobSpec& job, const v1::DataSummary& agreed,
                          const v1::DataSummary& own) {
  if (own.targets() != agreed.targets()) {
    const auto kind = [](uint32_t targets) {
      return targets == 0 ? "a class" : Counted(targets, "number");
    };
    return absl::FailedPreconditionError(absl::StrCat("each of its labels is ", kind(own.targets()),
                                                      ", but the job's are ",
                                                      kind(agreed.targets()), "."));
  }
  if (own.has_table() != agreed.has_table())
    return absl::FailedPreconditionError("only one of the two is a table.");
  if (!own.has_table() && DivisorOf(own) != DivisorOf(agreed)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "its inputs are divided by ", DivisorOf(own), ", but the job's by ", DivisorOf(agreed),
        ". Store them alike, or if they are on one scale set ", SourceName(job), ".divide_by."));
  }
  if (!own.has_table() && !std::ranges::equal(own.shape(), agreed.shape())) {
    return absl::FailedPreconditionError(
        absl::StrFormat("its samples have shape [%s], but the job's have [%s].",
                        absl::StrJoin(own.shape(), ", "), absl::StrJoin(agreed.shape(), ", ")));
  }
  // A module gets integers where they are stored, so real numbers would be cut.
  const bool cut =
      (agreed.input_type() != "reals" && own.input_type() == "reals" && DivisorOf(agreed) == 1) ||
      (agreed.whole_targets() && !own.whole_targets());
  if (!cut || !job.model().has_torchscript()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "it stores real numbers where the job's data has integers. Store them alike.");
}

absl::Status CheckPooled(const v1::JobSpec& job, const v1::DataSummary& agreed,
                         const v1::DataSummary& own) {
  if (own.digest() != agreed.digest() || own.train_samples() != agreed.train_samples()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its data (%d training samples, digest %08x) differs from the job's (%d, digest %08x). %s",
        own.train_samples(), own.digest(), agreed.train_samples(), agreed.digest(),
        job.model().has_script()
            ? "If the files are the same, the script draws unseeded random numbers: "
              "split the data after regatta.init, which seeds the global generators, and "
              "for augmentation with another generator give run.batches a data_version. "
              "Sites with data of their own use the local partition."
            : "Give every worker the same files, or use the local partition."));
  }
  if (own.test_samples() < agreed.test_samples()) {
    return absl::FailedPreconditionError(
        "it would withhold the job's evaluations. Lower its --min-rows to that of the others.");
  }
  if (CheckSameData(agreed.fingerprint(), own.fingerprint()).ok()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "its data differs from the job's in the values of some samples. Give every worker the same "
      "files, or use the local partition.");
}

// A name in the job need match the data of only one site, so this check is made only if all the
// sites are there.
absl::Status CheckNamesMatch(const v1::JobSpec& job, const Sites& sites) {
  if (IsLocal(job) && sites.size() < job.workers().count()) return absl::OkStatus();
  for (const std::string& name : sites[0].second.unmatched()) {
    const auto lacks = [&](const auto& site) {
      return std::ranges::count(site.second.unmatched(), name) > 0;
    };
    if (std::ranges::all_of(sites, lacks))
      return absl::FailedPreconditionError(name +
                                           " matches nothing in the data. Correct or remove it.");
  }
  return absl::OkStatus();
}

// Adds the sites' notes. A note that only some sites have is given with their names.
void AddNotes(const Sites& sites,
              const std::function<std::vector<std::string>(const v1::DataSummary&)>& notes_of,
              v1::DataSummary& agreed) {
  std::map<std::string, std::vector<std::string>> holders;
  for (const auto& [site, data] : sites) {
    for (std::string& note : notes_of(data)) holders[std::move(note)].push_back(site);
  }
  for (const auto& [note, names] : holders)
    agreed.add_notes(names.size() == sites.size() ? note : "at " + ListSome(names) + ": " + note);
}

// The test samples must not be ones that the starting weights were trained on.
absl::Status CheckHoldout(const v1::JobSpec& job, const Description& earlier,
                          const v1::DataSummary& own) {
  const double share = own.holdout();
  if (share == 0 || TrainingPathOf(job).empty()) return absl::OkStatus();
  const bool same_rule = earlier.data.format() == kDataFormat;
  if (const std::string column = ChangedColumn(earlier.data.table(), own.table());
      same_rule && !column.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("only one of the two jobs has the column ", Quoted(column),
                     " outside data.csv.ignore, so they would hold out other rows. "
                     "Make them alike, or give data.csv a test_path."));
  }
  // The two jobs may reach one file from different folders.
  const auto name = [](const std::string& path) {
    return (Path("/") / path / "x").lexically_normal().parent_path().filename();
  };
  if (same_rule &&
      (name(earlier.path) != name(TrainingPathOf(job)) || share <= earlier.data.holdout()))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("it held out ", same_rule ? "fewer" : "other",
                   " samples, so this job could be tested on ones ",
                   "that its weights were trained on. Give ", SourceName(job),
                   " a test_path, or set ", "evaluation.holdout to ", earlier.data.holdout(), "."));
}

// Compares the settings that the sites had to apply to their data before they could know the
// earlier job's description.
absl::Status CheckSettings(const v1::JobSpec& job, const Description& earlier) {
  const auto differs = [](std::string_view what, const std::string& source, Reading was) {
    return absl::FailedPreconditionError(
        absl::StrCat("it ", what, " otherwise. ", OfferReadings(source, {std::move(was)})));
  };
  if (ScalingOf(job.data().normalize()) != ScalingOf(earlier.normalize))
    return differs("normalised its inputs", "data",
                   {"as it had", "normalize", ScalingOf(earlier.normalize)});
  if (job.data().has_image_folder() && earlier.resize > 0 &&
      earlier.resize != job.data().image_folder().resize())
    return differs("scaled its images", SourceName(job), {"as it had", "resize", earlier.resize});
  std::map<std::string, std::string> own = LabelMapOf(job);
  for (const auto& [label, name] : earlier.label_map) {
    // A label that is not mapped now, and is no class either, is refused where it is met.
    const bool is_class =
        std::ranges::count(earlier.data.class_names(), label, &v1::ClassName::key) > 0;
    if (own.contains(label) ? own[label] != name : is_class && label != name)
      return differs("mapped its labels", SourceName(job),
                     {"as it had", "label_map", earlier.label_map});
  }
  return absl::OkStatus();
}

absl::Status Inherit(const v1::JobSpec& job, const Sites& sites, const Description& earlier,
                     v1::DataSummary& agreed) {
  RETURN_IF_ERROR(CheckHoldout(job, earlier, agreed));
  if (IsLanguageModel(job)) return absl::OkStatus();
  RETURN_IF_ERROR(CheckSettings(job, earlier));
  const v1::DataSummary& was = earlier.data;
  if (was.has_table() && agreed.has_table()) {
    InheritTable(was, sites, agreed);
  } else {
    agreed.clear_table();
    if (was.has_table()) agreed.mutable_table();
    *agreed.mutable_shape() = was.shape();
    agreed.set_divide_by(DivisorOf(was));
  }
  agreed.set_targets(was.targets());
  if (was.class_names().empty() && !agreed.class_names().empty())
    return AgreeOnClasses(job, sites, agreed);
  std::vector<std::string> names;
  for (const v1::ClassName& name : was.class_names()) names.push_back(name.key());
  if (const std::vector<std::string> declared = DeclaredClasses(job);
      !declared.empty() && declared != names) {
    return absl::FailedPreconditionError(
        "its outputs stand for other classes. " +
        OfferReadings(SourceName(job), {{"as it had", "classes", names}}));
  }
  *agreed.mutable_class_names() = was.class_names();
  agreed.set_classes(was.classes());
  return absl::OkStatus();
}

// The first worker's summary, with the sizes of all the workers' data, and without the fields that
// concern only one site.
v1::DataSummary JoinSizes(const v1::JobSpec& job, const Sites& workers) {
  v1::DataSummary agreed = workers[0].second;
  if (IsLocal(job)) agreed.clear_fingerprint();
  agreed.clear_evaluation_withheld();
  agreed.clear_notes();
  agreed.clear_class_rows();
  agreed.clear_unmatched();
  for (const auto& [name, own] : std::span(workers).subspan(1)) {
    if (IsLocal(job)) {
      agreed.set_classes(std::max(agreed.classes(), own.classes()));
      agreed.set_train_samples(agreed.train_samples() + own.train_samples());
      agreed.set_test_samples(agreed.test_samples() + own.test_samples());
      agreed.set_holdout(std::max(agreed.holdout(), own.holdout()));
      agreed.set_whole_targets(agreed.whole_targets() && own.whole_targets());
      if (own.input_type() == "reals" && DivisorOf(agreed) == 1) agreed.set_input_type("reals");
    } else {
      // Workers that share their data evaluate on it only if none of them withholds its evaluation.
      agreed.set_test_samples(std::min(agreed.test_samples(), own.test_samples()));
    }
  }
  return agreed;
}

// The worker to name in an error as the one that `name` disagrees with. If `own` lacks an agreed
// column, that is the first worker that has the column. Otherwise it is the first other worker.
const std::string& Counterpart(const Sites& workers, const std::string& name,
                               const v1::DataSummary& agreed, const v1::DataSummary& own) {
  const auto has = [](const v1::DataSummary& data, const v1::Column& column) {
    return std::ranges::binary_search(data.table().columns(), column.name(), {}, &v1::Column::name);
  };
  const auto& columns = agreed.table().columns();
  const auto lacking =
      std::ranges::find_if_not(columns, [&](const auto& one) { return has(own, one); });
  const auto other = std::ranges::find_if(workers, [&](const auto& worker) {
    return worker.first != name && (lacking == columns.end() || has(worker.second, *lacking));
  });
  return other == workers.end() ? name : other->first;
}

}  // namespace

absl::Status CheckAgreement(const v1::JobSpec& job, const v1::DataSummary& agreed,
                            const v1::DataSummary& own) {
  if (own.format() != agreed.format()) {
    return absl::FailedPreconditionError(
        "it reads data by other rules than the job's. Give every worker the same release.");
  }
  RETURN_IF_ERROR(CheckSamples(job, agreed, own));
  RETURN_IF_ERROR(CheckTable(agreed, own));
  if (own.weights_digest() != agreed.weights_digest()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its frozen or pretrained weights (digest %08x) differ from the job's (%08x). Give every "
        "worker the same ones%s.",
        own.weights_digest(), agreed.weights_digest(),
        job.model().pretrained().has_hub() ? ", by naming a commit in model.pretrained.revision"
                                           : ""));
  }
  if (own.reference_digest() != agreed.reference_digest()) {
    return absl::FailedPreconditionError(
        "its reference samples differ from the job's. Give every worker the same file for "
        "trust.predictions.");
  }
  RETURN_IF_ERROR(CheckClasses(job, agreed, own));
  return IsLocal(job) ? absl::OkStatus() : CheckPooled(job, agreed, own);
}

absl::StatusOr<v1::DataSummary> CombineData(const v1::JobSpec& job, const Sites& workers,
                                            std::string_view init_preprocess) {
  v1::DataSummary agreed = JoinSizes(job, workers);
  if (agreed.train_samples() == 0)
    return absl::FailedPreconditionError("every shard is empty: there are no training samples.");
  const Sites sites(workers.begin(), IsLocal(job) ? workers.end() : workers.begin() + 1);
  AddNotes(
      sites,
      [](const v1::DataSummary& own) {
        return std::vector<std::string>(own.notes().begin(), own.notes().end());
      },
      agreed);
  const bool inherits =
      !init_preprocess.empty() && agreed.format() == kDataFormat && !RunsUserCode(job);
  const auto against_earlier = [](const absl::Status& status) {
    if (status.ok()) return status;
    return absl::FailedPreconditionError(absl::StrCat(
        "the data does not fit the job that made model.init_from: ", status.message(),
        " To use the weights on unrelated data, copy them away from their preprocess.json."));
  };
  if (inherits) {
    const absl::StatusOr<Description> earlier = ParseDescription(init_preprocess);
    RETURN_IF_ERROR(
        against_earlier(earlier.ok() ? Inherit(job, sites, *earlier, agreed) : earlier.status()));
  } else {
    // Names are checked only here, because a job that inherits a description keeps the earlier
    // job's names, whatever its own data has.
    RETURN_IF_ERROR(CheckNamesMatch(job, sites));
    if (job.data().has_csv()) RETURN_IF_ERROR(AgreeOnTable(job, sites, agreed));
    RETURN_IF_ERROR(AgreeOnClasses(job, sites, agreed));
  }
  for (const auto& [name, own] : workers) {
    const absl::Status fit = CheckAgreement(job, agreed, own);
    if (fit.ok()) continue;
    if (inherits) return against_earlier(Prefixed("worker " + name, fit));
    return Prefixed(
        absl::StrCat("worker ", name, " disagrees with ", Counterpart(workers, name, agreed, own)),
        fit);
  }
  if (agreed.format() == kDataFormat)
    AddNotes(sites, [&](const v1::DataSummary& own) { return NotesOnTable(agreed, own); }, agreed);
  if (agreed.statistics_withheld() && job.privacy().has_differential() && agreed.has_table()) {
    if (!inherits) {
      RETURN_IF_ERROR(ApplyGivenScales(job, *agreed.mutable_table()));
    } else if (!job.privacy().differential().scales().empty()) {
      return absl::FailedPreconditionError(
          "privacy.differential.scales: model.init_from brings its own. Remove them.");
    }
  }
  JoinClassCounts(sites, agreed);
  if (!inherits) NoteOrderOfClasses(job, agreed);
  RETURN_IF_ERROR(CheckFiguresFit(job, agreed));
  if (agreed.ByteSizeLong() <= kMaxSummaryBytes) return agreed;
  return TooMuchToDescribe(agreed);
}

std::vector<std::string> FurtherNotes(const v1::DataSummary& agreed, const v1::DataSummary& own) {
  if (agreed.format() != kDataFormat) return {};
  std::vector<std::string> notes = NotesOnTable(agreed, own);
  notes.insert(notes.end(), own.notes().begin(), own.notes().end());
  std::erase_if(notes, [&](const std::string& note) {
    return std::ranges::any_of(agreed.notes(),
                               [&](const std::string& said) { return said.ends_with(note); });
  });
  return notes;
}

absl::Status CheckSameData(uint32_t earlier, uint32_t fingerprint, bool disguised) {
  if (earlier == 0 || fingerprint == 0 || earlier == fingerprint) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("its local data has changed since this shard trained on it",
                   disguised ? ", or its --state-dir has. Put it" : ". Put that data",
                   " back, or start a "
                   "new job from this one's model with model.init_from."));
}

}  // namespace regatta
