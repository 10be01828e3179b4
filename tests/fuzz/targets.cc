#include "tests/fuzz/targets.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "absl/log/absl_check.h"
#include "common/job/agreement.h"
#include "common/job/description.h"
#include "common/job/job_file.h"
#include "common/json/print_message.h"
#include "common/results/module_records.h"
#include "common/tensor/stream.h"
#include "engine/site/policy.h"
#include "worker/host/script_data.h"
#include "worker/native/data/csv_source.h"
#include "worker/native/data/idx.h"
#include "worker/native/data/images.h"
#include "worker/native/data/site_floor.h"
#include "worker/native/data/token_file.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/text/documents.h"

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
  absl::StatusOr<Dataset> data =
      LoadCsv(kJob, {.data_dir = folder, .cache_dir = folder, .mirror = {}});
  if (!data.ok() || !NameClasses(kJob, 0, *data).ok()) return false;
  data->found.set_format(kDataFormat);
  const absl::StatusOr<v1::DataSummary> combined = CombineData(kJob, {{"site", Summarize(*data)}});
  if (!combined.ok()) return false;
  const v1::DataSummary& agreed = *combined;
  ABSL_CHECK_OK(ParseDescription(PrintDescription(kJob, agreed)).status());
  const std::shared_ptr<const SampleReader> reader =
      data->train.reader->Encoded(agreed.table()).value();
  std::vector<float> inputs(agreed.shape(0));
  for (size_t i = 0; i < data->train.size(); ++i) {
    ABSL_CHECK_OK(reader->Read(data->train.rows[i], std::nullopt, inputs));
    ABSL_CHECK(std::ranges::all_of(inputs, [](float value) { return std::isfinite(value); }));
    ABSL_CHECK(std::cmp_less(data->train.labels[i], agreed.classes()));
  }
  return true;
}

// It can be shown again.
bool Preprocess(std::string_view bytes, const Path& /*folder*/) {
  const absl::StatusOr<Description> description = ParseDescription(bytes);
  if (!description.ok()) return false;
  ABSL_CHECK_OK(ParseDescription(PrintDescription({}, description->data)).status());
  return true;
}

// A PNG whose chunks have the right checksums, as otherwise hardly any change would get past them.
std::string WithChecksums(std::string png) {
  for (size_t at = 8; at + 12 <= png.size();) {
    uint32_t length = 0;
    std::memcpy(&length, &png[at], 4);
    length = __builtin_bswap32(length);
    if (length > png.size() - at - 12) break;
    const uint32_t crc = __builtin_bswap32(Crc32(std::string_view(png).substr(at + 4, length + 4)));
    std::memcpy(&png[at + 8 + length], &crc, 4);
    at += length + 12;
  }
  return png;
}

// It has a value for each channel of each pixel.
bool Png(std::string_view bytes, const Path& /*folder*/) {
  // An image within the limit may take more memory than the fuzzer allows.
  if (!bytes.starts_with("\x89PNG") || bytes.size() < 24 || bytes.substr(16, 3) != "\0\0\0"s ||
      bytes.substr(20, 3) != "\0\0\0"s)
    return false;
  const absl::StatusOr<Image> image =
      DecodeImage(WithChecksums(std::string(bytes)), bytes.size() % 2 == 0);
  if (!image.ok()) return false;
  ABSL_CHECK_EQ(image->pixels.size(), image->height * image->width * image->channels);
  ABSL_CHECK_LE(std::ranges::max(Resized(*image, 3, 2).pixels), image->white);
  return true;
}

// Every id lies within the file, and within the vocabulary.
bool Tokens(std::string_view bytes, const Path& folder) {
  constexpr uint32_t kVocabulary = 1000;
  Text text;
  const bool read = AppendTokenFile(Written(bytes, folder), "uint16", kVocabulary, {}, text).ok();
  ForgetWatchedFiles();
  std::vector<int64_t> ids(text.tokens());
  text.Read(0, ids);
  ABSL_CHECK(std::ranges::all_of(
      ids, [](int64_t id) { return id >= 0 && std::cmp_less(id, kVocabulary); }));
  return read;
}

// No document is blank.
bool JsonDocuments(std::string_view bytes, const Path& folder) {
  DocumentOptions options;
  options.format = TextFormat::kJsonLines;
  return ReadDocuments(Written(bytes, folder), options,
                       [](const Passage& passage) {
                         ABSL_CHECK(!passage.text.empty());
                         return absl::OkStatus();
                       })
      .ok();
}

// A record lies within its archive.
bool Module(std::string_view bytes, const Path& /*folder*/) {
  std::string archive(bytes);
  ModuleRecords records(archive);
  bool found = false;
  for (size_t start = 0; start < archive.size(); ++start) {
    const std::span<char> record = records.At(start);
    ABSL_CHECK_LE(start + record.size(), archive.size());
    found |= !record.empty();
  }
  records.Seal();
  ABSL_CHECK_EQ(archive.size(), bytes.size());
  return found;
}

std::vector<std::string> PngSeeds() {
  // Two by two pixels. `rows` are stored without compression, and end with their Adler-32.
  const auto png = [](const std::string& form, const std::string& more, const std::string& rows) {
    const auto size = static_cast<char>(rows.size() - 4);
    return "\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR\0\0\0\x02\0\0\0\x02"s + form + "sum." + more +
           "\0\0\0"s + static_cast<char>(rows.size() + 7) + "IDAT\x78\x01\x01" + size + '\0' +
           static_cast<char>(~size) + '\xFF' + rows + "sum.\0\0\0\0IENDsum."s;
  };
  const auto zeros = [](char count) { return std::string(count, '\0') + '\0' + count + "\0\x01"s; };
  return {png("\x10\0\0\0\0"s, "\0\0\0\x04gAMA\0\x01\x86\xa0sum."s, zeros(10)),
          png("\x02\x03\0\0\x01"s, "\0\0\0\x03PLTEabcsum.\0\0\0\x01tRNSasum."s, zeros(6)),
          png("\x08\x06\0\0\0"s, "", zeros(18))};
}

std::vector<std::string> TokenSeeds() {
  const std::string header = "{'descr': '<i4', 'fortran_order': False, 'shape': (1, 2), }\n";
  return {"\x01\0\x02\x01\x03\0"s,
          "\x93NUMPY\x01\0"s + static_cast<char>(header.size()) + '\0' + header +
              "\x01\0\0\0\x02\0\0\0"s,
          "\x88\xd8\x34\x01\x01\0\0\0\x02\0\0\0"s + std::string(1012, '\0') + "\x01\0\x02\0"s};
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

// It can be applied to a job.
bool Policy(std::string_view bytes, const Path& /*folder*/) {
  const absl::StatusOr<v1::SitePolicy> policy = ParsePolicy(bytes);
  ABSL_CHECK(policy.ok() || absl::IsInvalidArgument(policy.status())) << policy.status();
  if (!policy.ok()) return false;
  const std::string rule = RuleAgainst(*policy, {}, [](const Path&) { return true; });
  ABSL_CHECK(!rule.empty() || (policy->users().empty() && !policy->has_privacy()));
  return true;
}

// What a script tells its host of its model and data. The first byte chooses the job. Each sample
// that the host then deals out is one that the script has.
bool Declaration(std::string_view bytes, const Path& /*folder*/) {
  static const std::array kPartitions = {"strided", "dirichlet", "local", "balanced"};
  internal::Declaration declared;
  // A dataset within the limit may take more memory than the fuzzer allows.
  if (bytes.empty() || !declared.ParseFromString(bytes.substr(1)) ||
      std::max(declared.samples(), declared.test_samples()) > 10000)
    return false;
  const std::string partition = kPartitions.at(static_cast<uint8_t>(bytes[0]) % kPartitions.size());
  const Plan plan(ParseJob(R"({"model": {"script": {"name": "a"}}, "strategy": {"fedavg": {}},
                               "workers": {"count": 3}})",
                           {"data.partition." + partition + "={}"})
                      .value());
  absl::StatusOr<ScriptData> data = ScriptData::Accept(plan, kDataFormat, declared, 0);
  if (!data.ok()) return false;
  ABSL_CHECK_OK(CheckLayout(data->layout()));
  const internal::Batches tests = data->TestBatches(0, 10000);
  ABSL_CHECK_LE(tests.batches_size(), std::max(declared.samples(), declared.test_samples()));
  for (uint32_t shard = 0; shard < 3 && !data->own_loop(); ++shard) {
    SampleStream& stream = data->StreamOf(shard, declared.samples());
    for (const uint32_t index : stream.Slice(0, 2 * stream.epoch_size()))
      ABSL_CHECK_LT(index, declared.samples());
  }
  return true;
}

std::vector<std::string> DeclarationSeeds() {
  internal::Declaration declared;
  *declared.mutable_layout() = ToProto(SeedLayout());
  declared.set_samples(9);
  for (int i = 0; i < 9; ++i) declared.add_labels(i % 3);
  const std::string held_out = declared.SerializeAsString();
  declared.set_test_samples(4);
  return {'\0' + held_out, '\1' + held_out, '\2' + declared.SerializeAsString()};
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
          {"path": "p", "label": "y", "categories": {"c": ["a", 1]}, "replace": {"c": {"A": "a"}}, "ignore": [2]}}, "strategy": {"diloco": {}}})"};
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
        ",Id,share,cost,y\n0,1,5%,$1,1.0\n1,2,None,-$2,0\n2,3,7%,3,0\n3,4,8%,$4,1.0\n",
        "\xEF\xBB\xBFtitle\r\n\r\nY ;a\r\np;1.234,5\r\nq;?\r\np;2,5\r\nq;3\r\n",
        "\xFF\xFEy\0\t\0a\0\n\0p\0\t\0001\0\n\0q\0\t\0002\0\n\0p\0\t\0003\0\n\0q\0\t\0003\0"s}},
      {"preprocess",
       Preprocess,
       {R"({"input_shape": [3], "classes": 2, "divide_by": 1, "mean": [0], "class_names": ["a", "b"], "format": 2,
            "table": {"columns": [{"name": "c", "categories": ["x", "y"]}, {"name": "n", "count": 2, "mean": 0.5}]}})"}},
      {"png", Png, PngSeeds()},
      {"tokens", Tokens, TokenSeeds()},
      {"documents",
       JsonDocuments,
       {"{\"text\": \"a\\n\"}\n\n{\"text\": 2, \"b\": [1]}\n",
        R"([{"messages": [{"role": "user", "content": "a]"}]}, {"messages": [{"role": "assistant", "content": "\"b"}]}])",
        R"({"conversations": [{"from": "human", "value": "a"}]})"}},
      {"module",
       Module,  // A zip archive with the one record m/data/0.
       {"PK\003\004\024\000\000\000\000\000\000\000!\000\114\044\143\303\004\000\000\000"
        "\004\000\000\000\010\000\000\000m/\144\141\164\141/\060wxyzPK"
        "\001\002\024\003\024\000\000\000\000\000\000\000!\000\114\044\143\303\004\000\000\000"
        "\004\000\000\000\010\000\000\000\000\000\000\000\000\000\000\000\200\001\000\000\000\000"
        "m/\144\141\164\141/\060PK\005\006\000\000\000\000\001\000\001\000\066\000"
        "\000\000\052\000\000\000\000\000"s}},
      {"policy",
       Policy,
       {R"({"users": ["a"], "models": ["mlp"], "paths": ["b/c"], "columns": ["d"], "scripts": ["e"],
            "privacy": {"secure_aggregation": {"threshold": 3}, "differential": {"max_epsilon": 2}}})"}},
      {"declaration", Declaration, DeclarationSeeds()},
      {"stream", TensorStream, {StreamSeed()}}};
}

}  // namespace regatta
