#include "worker/launch/checkpoint_folder.h"

#include <algorithm>
#include <fstream>
#include <iostream>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "common/job/evaluation.h"
#include "common/json/print_message.h"
#include "common/results/results.h"
#include "common/tensor/splice.h"
#include "google/protobuf/util/message_differencer.h"

namespace regatta {
namespace {

using Record = internal::LaunchRecord;

constexpr uint32_t kFormat = 1;
constexpr size_t kMaxRecordBytes = 64 << 20;
constexpr size_t kCrcDigits = 8;

uint64_t RoundOf(const Record& record) { return record.tracker().progress().round(); }

std::string Sealed(std::string_view bytes) {
  return absl::StrFormat("%08x%s", Crc32(bytes), bytes);
}

// Without what may change from one launch of it to the next.
v1::JobSpec Essence(v1::JobSpec job) {
  job.clear_priority();
  job.clear_micro_batch_size();
  job.clear_timeouts();
  job.clear_checkpoint();
  job.clear_workers();
  job.mutable_model()->clear_activation_checkpointing();
  job.mutable_evaluation()->clear_every_rounds();
  job.mutable_evaluation()->clear_max_batches();
  if (job.strategy().has_fsdp()) job.mutable_strategy()->mutable_fsdp()->clear_shard();
  if (job.data().has_hdf5() && !job.data().hdf5().channels_last())
    job.mutable_data()->mutable_hdf5()->set_channels_last(false);
  return job;
}

// Empty if there is none.
std::string Difference(const Record& stored, const Record& own) {
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(Essence(stored.job()), Essence(own.job()));
  }
  if (!report.empty()) return Printable(report.substr(0, report.find('\n')), 200);
  const auto essence = [&](v1::DataSummary data) {
    // The first release stored no fingerprint.
    if (stored.data().fingerprint() == 0) data.clear_fingerprint();
    // The weights' digest stands for the first two, and the last is only for people.
    data.clear_architecture();
    data.clear_base_commit();
    data.clear_notes();
    return data.SerializeAsString();
  };
  if (essence(stored.data()) != essence(own.data())) return "its data differs";
  return stored.init_crc() == own.init_crc() ? "" : "its model.init_from differs";
}

bool HasRecord(const Path& folder) {
  return std::ranges::any_of(EntriesOf(folder),
                             [](const Path& file) { return file.extension() == ".record"; });
}

absl::Status CopyModel(TensorReader& from, const Path& path) {
  const Layout model = Exported(from.layout());
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, model));
  for (size_t i = 0; i < model.size(); ++i) RETURN_IF_ERROR(CopyTensor(from, i, writer, i));
  return writer.Finish().status();
}

// Puts the lines in place of whatever follows the file's first `bytes`. Gives its new size.
template <typename Lines>
absl::StatusOr<uint64_t> WriteLines(const Path& path, uint64_t bytes, const Lines& lines) {
  std::error_code error;
  if (Exists(path)) std::filesystem::resize_file(path, bytes, error);
  std::ofstream log(path, std::ios::app);
  for (const v1::RoundMetrics& line : lines) {
    const std::string text = PrintMessage(line, JsonStyle::kReportLine);
    log << text;
    bytes += text.size();
  }
  if (!log.flush() || error) return FileError(error ? error.value() : errno, "write", path);
  RETURN_IF_ERROR(Sync(path));
  return bytes;
}

}  // namespace

Claimant ClaimantOf(const internal::LaunchOrder& order) {
  const std::string settings = PrintMessage(Essence(order.job()), JsonStyle::kSettings);
  return {"launch:" + Sha256Hex(settings).substr(0, 16),
          order.job(),
          {order.inputs().begin(), order.inputs().end()},
          order.overwrite()};
}

absl::Status CheckpointFolder::CheckOwner(const internal::LaunchOrder& order) {
  absl::Status owned = ResultsFolder::CheckOwner(order.out(), ClaimantOf(order));
  const CheckpointFolder folder(Path(order.out()) / kCheckpointsFolder);
  if (owned.ok() || folder.empty()) return owned;
  const absl::StatusOr<Record> stored = folder.ReadRecord(folder.Rounds().front());
  if (!stored.ok()) return owned;
  Record own = *stored;
  *own.mutable_job() = order.job();
  const std::string difference = Difference(*stored, own);
  if (difference.empty()) return owned;
  return {owned.code(), absl::StrCat(owned.message(), " It has a different job's checkpoint (",
                                     difference, ").")};
}

absl::StatusOr<CheckpointFolder> CheckpointFolder::Open(const Path& out) {
  const Path folder = out / kCheckpointsFolder;
  if (!EntriesOf(folder).empty() && !Exists(folder / "lock") && !HasRecord(folder)) {
    return absl::InvalidArgumentError(
        "--out: " + folder.string() +
        " holds files that Regatta did not write. Choose another folder.");
  }
  RETURN_IF_ERROR(MakePrivateFolders(folder));
  MakePrivate(folder);
  // It marks the folder as a launch's.
  RETURN_IF_ERROR(WriteWholeFile(folder / "lock", ""));
  return CheckpointFolder(folder);
}

Path CheckpointFolder::PathOf(uint64_t round, const char* extension) const {
  return folder_ / absl::StrFormat("round-%06d.%s", round, extension);
}

std::vector<uint64_t> CheckpointFolder::Rounds() const {
  std::vector<uint64_t> rounds;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, missing)) {
    const std::string stem = entry.path().stem();
    if (uint64_t round = 0; absl::SimpleAtoi(absl::StripPrefix(stem, "round-"), &round) &&
                            entry.path() == PathOf(round, "record")) {
      rounds.push_back(round);
    }
  }
  std::ranges::sort(rounds, std::greater());
  return rounds;
}

absl::StatusOr<Record> CheckpointFolder::ReadRecord(uint64_t round) const {
  ASSIGN_OR_RETURN(const std::string bytes,
                   ReadWholeFile(PathOf(round, "record"), kMaxRecordBytes));
  const std::string body = bytes.substr(std::min(kCrcDigits, bytes.size()));
  Record record;
  if (Sealed(body) != bytes || !record.ParseFromString(body) || RoundOf(record) != round) {
    return absl::DataLossError(PathOf(round, "record").string() + " is damaged");
  }
  return record;
}

v1::DataSummary CheckpointFolder::DataOf(const v1::JobSpec& job) const {
  for (const uint64_t round : Rounds()) {
    const absl::StatusOr<Record> stored = ReadRecord(round);
    if (!stored.ok()) continue;
    Record own = *stored;
    *own.mutable_job() = job;
    return Difference(*stored, own).empty() ? stored->data() : v1::DataSummary();
  }
  return {};
}

absl::StatusOr<TensorReader> CheckpointFolder::Verify(const Record& record) const {
  ASSIGN_OR_RETURN(
      TensorReader tensors,
      TensorReader::OpenStored(PathOf(RoundOf(record), "safetensors"), record.digest()));
  RETURN_IF_ERROR(tensors.Verify().status());
  return tensors;
}

absl::StatusOr<std::optional<CheckpointFolder::Checkpoint>> CheckpointFolder::Resume(
    const Record& own, bool overwrite) {
  for (const uint64_t round : Rounds()) {
    const absl::StatusOr<Record> record = ReadRecord(round);
    if (record.ok() && record->format() != kFormat) {
      return absl::InvalidArgumentError("a newer Regatta wrote " + folder_.string() +
                                        ". Upgrade this one.");
    }
    if (const std::string other = record.ok() ? Difference(*record, own) : ""; !other.empty()) {
      // The data has been read by that checkpoint's rules, which a new job must not have.
      const bool old_rules = own.data().format() != kDataFormat;
      if (overwrite && !old_rules) {
        RemoveLaunchCheckpoints(folder_);
        return std::nullopt;
      }
      return absl::InvalidArgumentError(absl::StrCat(
          "--out: ", folder_.string(), " holds a different job's checkpoint (", other,
          "). Choose another folder, or ", old_rules ? "remove that one." : "add --overwrite."));
    }
    absl::StatusOr<TensorReader> tensors = record.ok() ? Verify(*record) : record.status();
    if (tensors.ok()) {
      latest_ = *record;
      std::error_code missing;
      const uint64_t size = std::filesystem::file_size(folder_ / kMetricsFile, missing);
      if (missing || size < latest_.log_bytes()) {
        std::cerr << "warning: the metrics before round " << round << " are lost.\n";
        latest_.clear_log_bytes();
      }
      return Checkpoint{*record, *std::move(tensors)};
    }
    if (!absl::IsDataLoss(tensors.status())) return tensors.status();
    std::cerr << "warning: passing over round " << round << ": " << tensors.status().message()
              << '\n';
  }
  return std::nullopt;
}

absl::Status CheckpointFolder::Add(Record record, const std::vector<v1::RoundMetrics>& lines) {
  const uint64_t round = RoundOf(record);
  // Later ones were passed over as damaged, and their lines are about to be replaced.
  for (const uint64_t other : Rounds()) {
    if (other > round) Remove(other);
  }
  ASSIGN_OR_RETURN(const uint64_t log_bytes,
                   WriteLines(folder_ / kMetricsFile, latest_.log_bytes(), lines));
  record.set_format(kFormat);
  record.set_log_bytes(log_bytes);
  RETURN_IF_ERROR(Publish(Scratch(), PathOf(round, "safetensors")));
  RETURN_IF_ERROR(WriteWholeFile(Scratch(), Sealed(record.SerializeAsString())));
  RETURN_IF_ERROR(Publish(Scratch(), PathOf(round, "record")));
  latest_ = std::move(record);
  Prune();
  return absl::OkStatus();
}

void CheckpointFolder::Remove(uint64_t round) const {
  for (const char* extension : {"record", "safetensors"}) Discard(PathOf(round, extension));
}

std::optional<Record> CheckpointFolder::Best() const {
  std::optional<Record> best;
  const std::vector<uint64_t> rounds = Rounds();
  for (const uint64_t round : std::views::reverse(rounds)) {
    Record record = ReadRecord(round).value_or(Record());
    const v1::EvalResult& eval = record.tracker().progress().eval();
    if (eval.round() == round &&
        IsBetter(eval, best ? best->tracker().progress().eval() : v1::EvalResult()))
      best = std::move(record);
  }
  return best;
}

void CheckpointFolder::Prune() const {
  const uint64_t best = RoundOf(Best().value_or(Record()));
  uint32_t scheduled = 0;
  for (const uint64_t round : Rounds()) {
    const Record record = ReadRecord(round).value_or(Record());
    const bool recent = !IsUnscheduled(record.job(), record.tracker().progress()) &&
                        ++scheduled <= latest_.job().checkpoint().keep();
    if (!recent && round != best && round != RoundOf(latest_)) Remove(round);
  }
}

absl::Status CheckpointFolder::Export(const Record& record, const Path& staging) const {
  ASSIGN_OR_RETURN(
      TensorReader tensors,
      TensorReader::OpenStored(PathOf(RoundOf(record), "safetensors"), record.digest()));
  RETURN_IF_ERROR(CopyModel(tensors, staging / kModelFile));
  // The log may have been lost since.
  const uint64_t log_bytes = std::min(record.log_bytes(), latest_.log_bytes());
  std::error_code error;
  if (log_bytes > 0)
    std::filesystem::copy_file(folder_ / kMetricsFile, staging / kMetricsFile, error);
  if (error) return FileError(error.value(), "write", staging / kMetricsFile);
  return WriteLines(staging / kMetricsFile, log_bytes, record.tracker().lines()).status();
}

}  // namespace regatta
