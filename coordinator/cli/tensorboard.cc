#include "coordinator/cli/tensorboard.h"

#include <bit>
#include <fstream>
#include <iostream>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/json/document.h"
#include "common/results/results.h"
#include "regatta/internal/tensorboard.pb.h"

namespace regatta {
namespace {

template <typename Number>
std::string BytesOf(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// TFRecord's framing: the length and then the message, each with a masked CRC-32C.
std::string Framed(const internal::BoardEvent& event) {
  const auto checked = [](const std::string& bytes) {
    const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
    return bytes + BytesOf<uint32_t>(std::rotr(crc, 15) + 0xA282EAD8U);
  };
  return checked(BytesOf<uint64_t>(event.ByteSizeLong())) + checked(event.SerializeAsString());
}

// It throws if the line has another form.
internal::BoardEvent EventOf(Json line) {
  internal::BoardEvent event;
  event.set_step(line.at("round").get<int64_t>());
  if (absl::Time time;
      absl::ParseTime(absl::RFC3339_full, line.at("time").get<std::string>(), &time, nullptr)) {
    event.set_wall_time(absl::ToDoubleSeconds(time - absl::UnixEpoch()));
  }
  const auto add = [&](const std::string& tag, const Json& value) {
    if (!value.is_number()) return;
    internal::BoardScalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(tag);
    scalar.set_value(value.get<float>());
  };
  const auto add_scores = [&](const std::string& group, Json& result) {
    for (const char* name : {"loss", "accuracy", "perplexity"})
      if (!result["metrics"].contains(name)) add(group + "/" + name, result[name]);
    for (const auto& [name, value] : result["metrics"].items())
      add(absl::StrCat(group, "/", name), value);
  };
  add("train/loss", line["train_loss"]);
  add("train/samples", line["samples"]);
  add("train/seconds", line["seconds"]);
  for (const auto& [name, value] : line["train_metrics"].items()) {
    // A logged figure does not mingle with ours of the same name.
    const bool taken = name == "samples" || name == "seconds";
    if (name != "loss") add((taken ? "train/logged_" : "train/") + name, value);
  }
  for (Json& update : line["updates"]) {
    if (line["updates"].size() > 1)
      add("client_" + update["shard"].dump() + "/train_loss", update["train_loss"]);
  }
  add_scores("eval", line["eval"]);
  for (Json& client : line["eval"]["clients"])
    add_scores("client_" + client["shard"].dump(), client);
  return event;
}

}  // namespace

absl::Status WriteTensorBoard(const Path& results) {
  const Path source = results / kMetricsFile;
  std::ifstream lines(source);
  if (!lines)
    return absl::InvalidArgumentError(
        "there is no " + source.string() +
        " to read. Name a folder that run, download or launch wrote.");
  const ScratchPath fresh(results / ".events");
  std::ofstream out(fresh.path(), std::ios::binary);
  internal::BoardEvent first;
  first.set_file_version("brain.Event:2");
  // A running TensorBoard then forgets what it has read from the file before this one.
  internal::BoardEvent start;
  start.mutable_session()->set_status(1);
  out << Framed(first) << Framed(start);
  uint64_t number = 0;
  try {
    for (std::string line; std::getline(lines, line);) {
      ++number;
      if (line.find_first_not_of(" \r") != std::string::npos)
        out << Framed(EventOf(Json::parse(line)));
    }
  } catch (const Json::exception&) {
    return absl::InvalidArgumentError(
        absl::StrCat(source.string(), ": line ", number,
                     " is not a round's metrics. Download the results again."));
  }
  // TensorBoard reads on in the file that it has open, and then looks only for one with a later
  // name.
  const std::vector<Path> earlier = EventFilesIn(results);
  const Path file =
      results / absl::StrCat(kEventFilePrefix, absl::ToUnixMicros(absl::Now()), kEventFileSuffix);
  if (!out.flush()) return FileError(errno, "write", file);
  RETURN_IF_ERROR(Rename(fresh.path(), file));
  // Earlier files are emptied rather than removed, since TensorBoard's Python loader never gets
  // past a file that has gone.
  for (const Path& old : earlier) std::ofstream(old, std::ios::trunc).close();
  std::cout << file.string() << '\n';
  return absl::OkStatus();
}

}  // namespace regatta
