#include "tests/fuzz/targets.h"

#include <algorithm>
#include <cmath>

#include "absl/log/absl_check.h"
#include "common/job/encoding.h"
#include "common/job/job_file.h"
#include "common/json/print_message.h"
#include "common/tensor/stream.h"
#include "worker/data/csv_source.h"
#include "worker/data/idx.h"

namespace regatta {
namespace {

using namespace std::string_literals;

Path Written(std::string_view bytes, const Path& folder) {
  ABSL_CHECK_OK(WriteWholeFile(folder / "input", bytes));
  return folder / "input";
}

// What `validate` prints is the same job again.
bool Job(std::string_view bytes, const Path& /*folder*/) {
  const absl::StatusOr<v1::JobSpec> job = ParseJob(bytes);
  ABSL_CHECK(job.ok() || absl::IsInvalidArgument(job.status())) << job.status();
  if (!job.ok()) return false;
  const std::string printed = PrintMessage(*job, JsonStyle::kSettings);
  const absl::StatusOr<v1::JobSpec> again = ParseJob(printed);
  ABSL_CHECK_OK(again.status()) << printed;
  ABSL_CHECK_EQ(PrintMessage(*again, JsonStyle::kSettings), printed);
  return true;
}

// Every tensor lies within the file.
bool Safetensors(std::string_view bytes, const Path& folder) {
  absl::StatusOr<TensorReader> file = TensorReader::OpenGiven(Written(bytes, folder));
  if (!file.ok()) return false;
  ABSL_CHECK_OK(CheckLayout(file->layout()));
  ABSL_CHECK_OK(file->Verify().status());
  return true;
}

// There are as many values as the shape says.
bool Idx(std::string_view bytes, const Path& folder) {
  const absl::StatusOr<IdxFile> file = ReadIdxFile(Written(bytes, folder));
  if (!file.ok()) return false;
  size_t values = 1;
  for (const uint32_t extent : file->shape) values *= extent;
  ABSL_CHECK_EQ(file->values.size(), values);
  return true;
}

// Every training row has a class, and finite inputs.
bool Csv(std::string_view bytes, const Path& folder) {
  static const v1::JobSpec kJob =
      ParseJob(R"({"model": {"mlp": {}}, "data": {"csv": {"path": "input", "label": "y"}},
                   "strategy": {"single": {}}})")
          .value();
  Written(bytes, folder);
  const absl::StatusOr<Dataset> data =
      LoadCsv(kJob, {.data_dir = folder, .cache_dir = folder, .mirror = {}});
  v1::DataSummary agreed;
  if (!data.ok() || !CombineEncodings(kJob, {{"site", Summarize(*data)}}, agreed).ok())
    return false;
  const std::shared_ptr<const SampleReader> reader = data->train.reader->Encoded(agreed.table());
  std::vector<float> inputs(agreed.shape(0));
  for (size_t i = 0; i < data->train.size(); ++i) {
    ABSL_CHECK_OK(reader->Read(data->train.rows[i], std::nullopt, inputs));
    ABSL_CHECK(std::ranges::all_of(inputs, [](float value) { return std::isfinite(value); }));
    ABSL_CHECK(std::cmp_less(data->train.labels[i], data->class_names.size()));
  }
  return true;
}

// A stream is written as messages, each after a byte with its length.
std::string Framed(const google::protobuf::MessageLite& message) {
  return static_cast<char>(message.ByteSizeLong()) + message.SerializeAsString();
}

bool TakeFramed(std::string_view& bytes, google::protobuf::MessageLite& message) {
  if (bytes.empty()) return false;
  const std::string_view body = bytes.substr(1, static_cast<uint8_t>(bytes[0]));
  bytes.remove_prefix(1 + body.size());
  return message.ParseFromString(body);
}

// The sink gets each tensor's bytes once and in order, or the stream gets a reason.
bool TensorStream(std::string_view bytes, const Path& folder) {
  v1::TensorLayout proto;
  if (!TakeFramed(bytes, proto)) return false;
  const absl::StatusOr<Layout> layout = FromProto(proto);
  if (!layout.ok()) return false;
  std::vector<v1::TensorChunk> chunks;
  for (v1::TensorChunk chunk; TakeFramed(bytes, chunk); chunks.push_back(chunk)) {
    // Otherwise hardly any change would get past the checksum.
    if (chunk.crc32() == 0) chunk.set_crc32(Crc32(chunk.data()));
  }
  size_t taken = 0;
  const NextChunk next = [&] { return taken < chunks.size() ? &chunks[taken++] : nullptr; };
  std::vector<uint64_t> sizes(layout->size());
  const absl::Status received = ReceiveTensors(*layout, next, [&](const v1::TensorChunk& chunk) {
    ABSL_CHECK_EQ(chunk.offset(), sizes.at(chunk.tensor()));
    sizes[chunk.tensor()] += chunk.data().size();
    return absl::OkStatus();
  });
  ABSL_CHECK(received.ok() || RejectionOf(received)) << received;
  if (!received.ok()) return false;
  taken = 0;
  const uint32_t digest = ReceiveFile(*layout, next, folder / "stored").value();
  TensorReader stored = TensorReader::OpenStored(folder / "stored", digest).value();
  ABSL_CHECK(stored.layout() == *layout);
  ABSL_CHECK_OK(stored.Verify().status());
  return true;
}

Layout SeedLayout() {
  return {{"w", DType::kF32, {2, 2}, v1::TENSOR_ROLE_PARAMETER, {"tied"}},
          {"n", DType::kI64, {}, v1::TENSOR_ROLE_BUFFER}};
}

std::string StreamSeed() {
  std::string stream = Framed(ToProto(SeedLayout()));
  for (const auto& [tensor, offset] : {std::pair(0, 0), {0, 8}, {1, 0}}) {
    v1::TensorChunk chunk;
    chunk.set_tensor(tensor);
    chunk.set_offset(offset);
    chunk.set_data("12345678");
    stream += Framed(chunk);
  }
  return stream;
}

std::vector<std::string> JobSeeds() {
  return {
      R"({"model": {"cnn": {}}, "data": {"builtin": "mnist", "normalize": {"mean": [0.1]},
          "partition": {"dirichlet": {"alpha": 0.5}}}, "optimizer": {"sgd": {"lr": 1e-2}}, /* a */
          "strategy": {"fedavg": {"aggregator": {"median": {}}}}, "timeouts": {"join": "1.5s"},
          "workers": {"count": 2, "ids": ["a", "b"], "labels": {"k": "\u00e9"}}})",
      R"({"model": {"gpt2": {}, "pretrained": {"hub": "a/b"}, "lora": {"experts": [2, 3]}},
          "data": {"text": {"path": "t"}}, "workers": {"count": 2}, "strategy": {"personalized":
          {"share": "expert_0", "trust": {"oracle": {"topics": [[1, 0], [0.5, 0.5]]}}}}})",
      R"({"model": {"llama": {"hidden_size": 64, "rope_scaling": {}}}, "data": {"synthetic": {}},
          "strategy": {"fsdp": {"shard": "full", "steps": 3}}, "checkpoint": {"interval": "9s"}})",
      "\xEF\xBB\xBF"
      R"({"model": {"mlp": {"hidden": [4]}}, "loss": "mse", "compression": "int8", "data": {"csv":
          {"path": "p", "label": "y", "categories": {"c": ["a", 1]}}}, "strategy": {"diloco": {}}})"};
}

}  // namespace

std::vector<FuzzTarget> FuzzTargets() {
  const std::string foreign = R"({"a":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}})";
  return {
      {"job", Job, JobSeeds()},
      {"safetensors",
       Safetensors,
       {EncodeHeader(PlanHeader(SeedLayout())) + std::string(24, '\0'),
        static_cast<char>(foreign.size()) + std::string(7, '\0') + foreign + "1234"}},
      {"idx",
       Idx,
       {"\0\0\x08\x03\0\0\0\x01\0\0\0\x02\0\0\0\x02"
        "1234"s,
        // Two labels, gzipped.
        "\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x63\x60\xe0\x60\x64\x60\x60\x60\x62\x64\x00\x00\x58\x9d\x87\x8c\x0a\x00\x00\x00"s}},
      {"csv",
       Csv,
       {"a,b,y\n1,x,p\n2.5,\"x,\"\"\",q\nNA,x,p\n-1e3,,q\n4,x,p\n",
        "\xEF\xBB\xBFtitle\r\n\r\nY ;a\r\np;1.234,5\r\nq;?\r\np;2,5\r\nq;3\r\n",
        "\xFF\xFEy\0\t\0a\0\n\0p\0\t\0001\0\n\0q\0\t\0002\0\n\0p\0\t\0003\0"s}},
      {"stream", TensorStream, {StreamSeed()}}};
}

}  // namespace regatta
