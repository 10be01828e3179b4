#include "common/job/agree_on_classes.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/readings.h"

namespace regatta {
namespace {

using Keys = std::vector<std::string>;

// The sort key of a class. Numbers come first, by value.
auto PlaceOf(const std::string& key) {
  double value = 0;
  const bool number = absl::SimpleAtod(key, &value) && std::isfinite(value);
  return std::tuple(!number, number ? value : 0, key);
}

// Finds labels that could be meant in two ways, and makes the errors that ask the user which is
// meant. One of the answers offered is to declare all the labels as classes.
class Questions {
 public:
  Questions(const v1::JobSpec& job, const Sites& sites) : job_(job), sites_(sites) {
    for (const auto& [site, data] : sites) {
      for (const v1::ClassRows& rows : data.class_rows()) {
        training_[rows.key()] += rows.training();
        if (rows.test()) tested_.insert(rows.key());
      }
    }
    for (const auto& [label, name] : LabelMapOf(job)) targets_.insert(name);
    for (const auto& [key, rows] : training_) all_.push_back(key);
    std::ranges::sort(all_, {}, PlaceOf);
  }

  // The numbers below `count` that no site is known to have as a label.
  Keys Gaps(uint32_t count) const {
    Keys gaps;
    for (uint32_t number = 0; !all_.empty() && number < count; ++number) {
      if (!training_.contains(absl::StrCat(number))) gaps.push_back(absl::StrCat(number));
    }
    return gaps;
  }

  absl::Status AboutLookalikes() const {
    const auto alike = FindLookalikes(all_, WithoutPunctuation);
    if (!alike || (IsMapped(alike->first) && IsMapped(alike->second))) return absl::OkStatus();
    Json joined = Json::object();
    std::map<std::string, std::string> firsts;
    for (const std::string& key : all_) {
      const std::string& first = firsts.emplace(WithoutPunctuation(key), key).first->second;
      if (first != key) joined[key] = first;
    }
    return Ask(absl::StrCat("the classes ", Quoted(alike->first), " and ", Quoted(alike->second),
                            " differ only in how they are written"),
               {"if they are one", "label_map", joined}, "if they differ",
               {alike->first, alike->second});
  }

  absl::Status AboutTestClasses() const {
    Keys alone;
    std::ranges::copy_if(all_, std::back_inserter(alone), [&](const std::string& key) {
      return tested_.contains(key) && training_.at(key) == 0 && !IsMapped(key);
    });
    if (alone.empty()) return absl::OkStatus();
    return Ask(absl::StrCat("only the test data has ", Counted(alone.size(), "label"), ": ",
                            ListSome(alone)),
               {"to leave those samples out (or put the class that is meant in the quotes)",
                "label_map", Unlabelled(alone)},
               "if the model is to be tested on a class that it cannot learn", alone);
  }

  // In a table, a class with only one row is more often a row of totals, a slip, or a number to
  // predict.
  absl::Status AboutLoneRows() const {
    Keys lone;
    std::ranges::copy_if(all_, std::back_inserter(lone), [&](const std::string& key) {
      return training_.at(key) == 1 && !IsMapped(key);
    });
    if (lone.empty() || !job_.data().has_csv()) return absl::OkStatus();
    std::string found =
        absl::StrCat("of ", all_.size(), " classes, ", lone.size(),
                     lone.size() == 1 ? " has" : " have", " only one row: ", ListSome(lone));
    if (!std::get<0>(PlaceOf(all_.back())))
      found += R"(. If the label is a number to predict, give the job "loss": "mse")";
    return Ask(found, {"to leave such rows out", "label_map", Unlabelled(lone)},
               "if they are classes", lone);
  }

  absl::Status AboutStrangers() const {
    // Many sites may have the same classes, so each set of classes is compared only once.
    std::map<Keys, std::string> kinds;
    for (const auto& [site, data] : sites_) {
      Keys own;
      for (const v1::ClassRows& rows : data.class_rows()) {
        if (rows.training() > 0) own.push_back(rows.key());
      }
      std::ranges::sort(own);
      if (own.size() < 2 || kinds.contains(own)) continue;
      for (const auto& [others, other] : kinds) {
        const auto shared = [&](const auto& key) { return std::ranges::binary_search(own, key); };
        if (std::ranges::any_of(others, shared)) continue;
        Json paired = Json::object();
        for (size_t i = 0; i < std::min(own.size(), others.size()); ++i) paired[own[i]] = others[i];
        return Ask(absl::StrCat(other, " has the classes ", ListSome(others), " and ", site,
                                " has ", ListSome(own), ", so they share none"),
                   {"if they are the same classes (check the pairs)", "label_map", paired},
                   "if they differ");
      }
      kinds.emplace(std::move(own), site);
    }
    return absl::OkStatus();
  }

 private:
  static Json Unlabelled(const Keys& keys) {
    // A Json object keeps its keys in order of insertion, which makes adding to a large one slow.
    constexpr size_t kEnough = 100;
    Json map = Json::object();
    for (size_t i = 0; i < std::min(keys.size(), kEnough); ++i) map[keys[i]] = "";
    return map;
  }

  // A class that `label_map` maps some label to counts as declared.
  bool IsMapped(const std::string& key) const { return targets_.contains(key); }

  // The job's `label_map` after `changes`, whose keys are classes.
  Json Remapped(const Json& changes) const {
    Json map = Json::object();
    for (const auto& [key, name] : changes.items()) {
      if (!IsMapped(key)) map[key] = name;
    }
    for (const auto& [label, name] : LabelMapOf(job_)) map[label] = changes.value(name, name);
    return map;
  }

  // The error that offers the user both readings. If there are too many classes to list, the second
  // reading maps the `doubtful` ones to themselves instead.
  absl::Status Ask(std::string_view found, Reading mapped, std::string otherwise,
                   const Keys& doubtful = {}) const {
    mapped.value = Remapped(mapped.value);
    Reading kept{std::move(otherwise), "classes", all_};
    if (all_.size() > kValuesOffered && !doubtful.empty() && doubtful.size() <= kValuesOffered) {
      Json same = Json::object();
      for (const std::string& key : doubtful) same[key] = key;
      kept = {kept.condition, "label_map", Remapped(same)};
    }
    return absl::FailedPreconditionError(
        absl::StrCat(found, ". ", OfferReadings(SourceName(job_), {mapped, kept})));
  }

  const v1::JobSpec& job_;
  const Sites& sites_;
  std::map<std::string, uint64_t> training_;
  std::set<std::string> tested_;
  std::set<std::string> targets_;
  Keys all_;
};

// A `label_map` that yields every class counts as declaring the classes.
bool AreDeclared(const v1::JobSpec& job, const std::vector<v1::ClassName>& names) {
  std::set<std::string> mapped;
  for (const auto& [label, name] : LabelMapOf(job)) mapped.insert(name);
  return !DeclaredClasses(job).empty() ||
         (!names.empty() && std::ranges::all_of(names, [&](const v1::ClassName& name) {
           return mapped.contains(name.key());
         }));
}

}  // namespace

absl::Status AgreeOnClasses(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed) {
  std::vector<v1::ClassName> names;
  std::set<std::string_view> seen;
  for (const auto& [site, data] : sites) {
    std::ranges::copy_if(data.class_names(), std::back_inserter(names),
                         [&](const v1::ClassName& name) { return seen.insert(name.key()).second; });
  }
  if (names.size() == 1 || names.size() > kMaxClasses) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the data has ", names.size(), " classes, such as ", Quoted(names[0].spelling()),
        ", not 2 to ", kMaxClasses, ". Check its labels."));
  }
  const Questions questions(job, sites);
  if (!AreDeclared(job, names)) {
    RETURN_IF_ERROR(questions.AboutLookalikes());
    RETURN_IF_ERROR(questions.AboutStrangers());
    RETURN_IF_ERROR(questions.AboutTestClasses());
    RETURN_IF_ERROR(questions.AboutLoneRows());
  }
  if (names.empty()) {
    if (const Keys gaps = questions.Gaps(agreed.classes()); !gaps.empty()) {
      agreed.add_notes(absl::StrCat(
          "the labels number the model's outputs, and no sample is known of ", ListSome(gaps),
          ". To have no such output, list the others in ", SourceName(job), ".classes"));
    }
    return absl::OkStatus();
  }
  // Declared classes are in the job's order, and folders in torchvision's.
  if (DeclaredClasses(job).empty()) {
    const bool folders = job.data().has_image_folder();
    std::ranges::sort(names, {}, [&](const v1::ClassName& name) {
      return folders ? std::tuple(true, 0.0, name.key()) : PlaceOf(name.key());
    });
  }
  agreed.mutable_class_names()->Assign(names.begin(), names.end());
  agreed.set_classes(names.size());
  return absl::OkStatus();
}

absl::Status CheckClasses(const v1::JobSpec& job, const v1::DataSummary& agreed,
                          const v1::DataSummary& own) {
  std::set<std::string_view> known;
  for (const v1::ClassName& name : agreed.class_names()) known.insert(name.key());
  for (const v1::ClassName& name : own.class_names()) {
    if (known.contains(name.key())) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "it has the class ", Quoted(name.spelling()),
        ", for which the model has no output. Map it with ", SourceName(job),
        ".label_map, or start afresh with all of them in ", SourceName(job), ".classes."));
  }
  if (own.classes() <= agreed.classes()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "its data has ", own.classes(), " classes, but the job's model has ", agreed.classes(), "."));
}

}  // namespace regatta
