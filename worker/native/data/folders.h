// Helpers for data that has one file for each sample.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "worker/native/data/dataset.h"

namespace regatta {

// Whether a file or a folder is hidden, or is an operating system's own.
bool IsClutter(const Path& path);
// The folders in `root` that are not clutter, sorted.
absl::StatusOr<std::vector<Path>> ListFolders(const Path& root, const DataContext& context);

struct Listing {
  // In the order of their paths, within each folder that was listed.
  std::vector<Path> samples;
  // Text files and their like, which cannot be samples.
  std::vector<Path> others;
};

// Adds the files in `folder` and below. Those with one of the extensions, in any case, are samples.
// InvalidArgument names one that may be a sample of another format. A symbolic link must lead where
// `context` allows.
absl::Status ListFiles(const Path& folder, std::span<const std::string_view> extensions,
                       const DataContext& context, Listing& listing);
void NoteOtherFiles(const Listing& listing, std::string_view where, v1::DataSummary& found);

enum class DataSplit { kNone, kTrain, kValidation, kTest };
// What a word such as "Train" or "val" stands for.
DataSplit SplitCalled(std::string_view word);
// The split that the last such word stands for, in a name like "seg_test" or "corpus_train_01".
DataSplit SplitNamedIn(std::string_view name);

struct SplitFolders {
  Path train;
  // Empty if samples are to be held out.
  Path test;
};

// Finds the folders of the training and the test data. A folder that holds `train` and `test` or
// `val` stands for those two, and its other folders are noted in `found`.
absl::StatusOr<SplitFolders> FindSplits(const std::string& path, const std::string& test_path,
                                        const DataContext& context, v1::DataSummary& found);

}  // namespace regatta
