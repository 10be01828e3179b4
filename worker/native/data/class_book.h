#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/job/readings.h"
#include "worker/native/data/dataset.h"
#include "worker/native/data/vocabulary.h"

namespace regatta {

// Turns labels as they are stored into classes, by the job's `label_map` and `classes`. Every
// source with labels goes through it.
class ClassBook {
 public:
  ClassBook(const v1::JobSpec& spec, const DataContext& context);

  // Whether the job has neither `label_map` nor `classes`.
  bool plain() const { return !declared_ && mapped_.size() == 0; }

  // Whether `label_map` or `classes` names the label.
  bool Names(const std::string& label) const {
    return mapped_.Find(label) || (declared_ && classes_.Find(label));
  }

  // The label's class, or nothing if it is missing. InvalidArgument, starting with the label, if
  // the job does not allow it or must say what it means.
  absl::StatusOr<std::optional<int32_t>> Add(std::string_view stored);
  // Marks the start of the test data, whose file may spell a whole number in its own way.
  void BeginTest() { spellings_.clear(); }
  // Sets the classes that were found, and the names in `label_map` that were not.
  void Finish(v1::DataSummary& found) const;

 private:
  absl::Status CheckMeaning(const std::string& label, const std::string& key);
  absl::StatusOr<std::optional<int32_t>> AddUnderFormat0(std::string_view stored);
  absl::Status Refuse(std::string_view label, std::string_view problem,
                      std::vector<Reading> readings) const;

  std::string source_;
  bool table_;
  bool format0_;
  bool has_floor_;
  bool declared_;
  Vocabulary classes_;
  // For each class: how it was first written, where that differs from its key.
  std::map<int32_t, std::string> first_spellings_;
  // The labels of `label_map`, the class of each, and whether the data has each.
  Vocabulary mapped_;
  std::vector<std::string> targets_;
  std::vector<bool> met_;
  // For each class's key: how the file in hand writes it.
  std::map<std::string, std::string> spellings_;
};

// Notes that `count` samples have no label. At a site that withholds its data, the note omits the
// number.
void NoteUnlabelled(size_t count, std::string_view where, v1::DataSummary& found);

}  // namespace regatta
