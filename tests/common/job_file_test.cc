#include "common/job/job_file.h"
#include "common/base/text.h"
#include "common/job/resolve.h"
#include "common/json/print_message.h"
#include "common/rpc/address.h"
#include "google/protobuf/unknown_field_set.h"
#include "google/protobuf/util/json_util.h"
#include "regatta/v1/status.pb.h"
#include "tests/support.h"

namespace regatta {
namespace {

using testing::HasSubstr;

std::string Printed(const v1::JobSpec& job) { return PrintMessage(job, JsonStyle::kSettings); }

std::string Utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(JobFile, GivesTheSameJobHoweverItWasSaved) {
  const std::string expected = Printed(JobWith({"name=é🚀", "batch_size=100"}));
  const std::string text =
      "// A job\r\n{\"name\": \"é🚀\", /* small */ \"batchSize\": 1e2, \"seed\": null,\r\n"
      R"("model": {"mlp": {}}, "data": {"synthetic": {}}, "strategy": {"fedavg": {}}} // end)";
  const std::u16string wide =
      u"{\"name\": \"é🚀\", \"batch_size\": \"100\",\r\n"
      uR"("model": {"mlp": {}}, "data": {"synthetic": {}}, "strategy": {"fedavg": {}}})";
  for (const std::string& bytes : {text, "\xEF\xBB\xBF" + text, Utf16(u"\uFEFF" + wide, false),
                                   Utf16(u"\uFEFF" + wide, true)}) {
    const absl::StatusOr<v1::JobSpec> job = ParseJob(bytes);
    ASSERT_OK(job.status());
    EXPECT_EQ(Printed(*job), expected);
  }
}

TEST(JobFile, ASyntaxErrorGivesItsLineAndColumn) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"{\r\n  \"name\": \"é\",}", "line 2, column 15"},
           {"{\"seed\": 1,\n}", "Remove the comma"},
           {"{'seed': 1}", "straight double quotes"},
           {"{\"seed\": 1", "line 1, column 11"},
           {R"({"name": "C:\data"})", "Write a backslash"},
           {"{\"seed\": 1e999}", "line 1, column"},
           {"\n{\"name\": \"caf\xE9\"}", "line 2, column 14: this is neither UTF-8"},
           {Utf16(u"{}", false), "UTF-16 with a byte order mark"},
           {Utf16(u"{}", true), "UTF-16 with a byte order mark"},
           {" \n", "empty"},
           {"model: mlp", "must be JSON"},
           {std::string(100000, '['), "nest at most 32"}}) {
    EXPECT_TRUE(FailsWith(ParseJob(text), message));
  }
}

TEST(JobFile, ARepeatedKeyGivesItsPath) {
  EXPECT_TRUE(FailsWith(ParseJob(R"({"optimizer": {"sgd": {"lr": 1, "lr": 2}}})"),
                        "optimizer.sgd.lr: this key appears twice"));
  EXPECT_TRUE(FailsWith(ParseJob(R"({"batch_size": 1, "batchSize": 2})"), "batch_size: this key"));
}

TEST(JobFile, AMistakeGivesItsPathAndTheNearestChoice) {
  for (const auto& [settings, message] :
       std::vector<std::pair<std::vector<std::string>, std::string>>{
           {{R"(strategy={"fedavg": {"round": 3}})"},
            R"(strategy.fedavg.round: unknown key. Did you mean "rounds"?)"},
           {{"rounds=3"}, "Did you mean strategy.fedavg.rounds or"},
           {{"epochs=3"}, "strategy.single.epochs or strategy.fedavg.local_epochs"},
           {{"strategy.diloco.transport=gloo"}, "The choices are mesh, hub"},
           {{"strategy.local_sgd.sync_every=0"}, "sync_every: must be at least 1"},
           {{"strategy.ddp={}", "compression=int8"}, "send changes to compress"},
           {{"strategy.ddp={}", "data.partition.dirichlet={}"}, "has no dirichlet shards"},
           {{"strategy.diloco={}", "timeouts.round=1s"}, "have no deadline"},
           {{"strategy.ddp={}", "workers.count=513"}, "at most 512 workers"},
           {{"model=CNN"}, R"(model: expected an object such as {"cnn": {}})"},
           {{R"(model={"cnn": {}, "mlp": {}})"}, "exclude each other"},
           {{"model={}"}, "model: needs one of cnn, mlp"},
           {{"data.builtin=fashion-mnist"}, R"(Did you mean "fashion_mnist"?)"},
           {{"precision=float32"}, R"(Did you mean "fp32"?)"},
           {{"batch_size=1.5"}, "batch_size: expected a whole number"},
           {{"batch_size=-1"}, "batch_size: expected a whole number"},
           {{"batch_size=0"}, "batch_size: must be at least 1"},
           {{"micro_batch_size=200"}, "at most 128, but is 200"},
           {{"optimizer.sgd.lr=NaN"}, "optimizer.sgd.lr: expected a number"},
           {{"optimizer.sgd.nesterov=true"}, "optimizer.sgd.nesterov: needs a momentum"},
           {{"optimizer.adam.betas=[0.9]"}, "needs two numbers"},
           {{R"(model.mlp.hidden=[8, "x"])"}, "model.mlp.hidden[1]"},
           {{"data.normalize.std=[0]"}, "data.normalize.std: must be above 0"},
           {{"data.normalize.mean=[1, 2]"}, "the data has 1 channel"},
           {{"data.synthetic.samples=100000000"}, "more than 4 GiB"},
           {{"data.idx.path=a{shard}"}, "{shard} needs"},
           {{"workers.count=2", "workers.min=3"}, "workers.min: must be at least 1 and at most 2"},
           {{R"(workers.ids=["a", "../b"])"}, "not a valid id"},
           {{R"(workers.devices=["T4", "T4"])", "workers.count=3"}, "one for each of the 3"},
           {{"strategy.single={}", "workers.count=2"}, "runs on one worker"},
           {{"data.partition.balanced={}", "strategy.fedavg.fraction=0.5"}, "must be 1"},
           {{"strategy.fedavg.aggregator.norm_clip={}"}, "max_norm: is needed"},
           {{"model.gpt2.n_head=5"}, "n_head: must divide n_embd, which is 768"},
           {{"model.gpt2.n_embd=1048560"}, "over 60 billion parameters"},
           {{"model.gpt2={}", "data.sequence_length=2000"}, "at most the model's n_positions"},
           {{"model.gpt2={}", "data.builtin=mnist"}, "takes tokens, text or synthetic data"},
           {{"model.gpt2={}", "data.normalize={}"}, "tokens are not normalised"},
           {{"data.tokens.path=a"}, "only a language model, such as gpt2"},
           {{"data.sequence_length=8"}, "only a language model takes sequences"},
           {{"model.resnet50={}", "data.synthetic.shape=[8]"}, "resnet50 takes [channels"},
           {{"strategy.fsdp.shard=zero3"}, "The choices are full, gradients, optimizer"},
           {{"optimizer.schedule.cosine.min_lr=1"}, "min_lr: must be at least 0 and at most 0.001"},
           {{"optimizer.clip_grad_norm=0"}, "clip_grad_norm: must be above 0"},
           {{"timeouts.join=30"}, "a duration with a unit"},
           {{"name=a\nb"}, "control characters"},
           {{"seed"}, "--set seed: write path.to.field=value"}}) {
    const absl::StatusOr<v1::JobSpec> job = ParseJob(kSmallestJob, settings);
    EXPECT_TRUE(FailsWith(job, message));
    EXPECT_TRUE(absl::IsInvalidArgument(job.status()));
  }
}

TEST(JobFile, DefaultsArePytorchsAndAnExplicitZeroStays) {
  EXPECT_EQ(JobWith({}).optimizer().adamw().weight_decay(), 0.01);
  EXPECT_EQ(JobWith({"optimizer.adamw.weight_decay=0"}).optimizer().adamw().weight_decay(), 0);
  EXPECT_EQ(JobWith({"evaluation.every_rounds=0"}).evaluation().every_rounds(), 0);
  EXPECT_EQ(JobWith({"workers.count=5"}).workers().min(), 3);
  EXPECT_EQ(JobWith({"workers.count=5", "data.partition.local={}"}).workers().min(), 5);
}

TEST(JobFile, DilocoDefaultsToNesterovOnTheMeshWithACheckpointAMinute) {
  const v1::JobSpec job = JobWith({"strategy.diloco={}"});
  const v1::Sgd& outer = job.strategy().diloco().outer_optimizer().sgd();
  EXPECT_TRUE(outer.lr() == 0.7 && outer.momentum() == 0.9 && outer.nesterov());
  EXPECT_EQ(job.checkpoint().interval().seconds(), 60);
  EXPECT_EQ(Printed(ParseJob(Printed(job)).value()), Printed(job));
  EXPECT_EQ(JobWith({"strategy.diloco.transport=hub"}).checkpoint().every_rounds(), 1);
}

TEST(JobFile, GivingOneFieldOfDilocosOuterOptimizerKeepsTheOthers) {
  const std::string sgd = "strategy.diloco.outer_optimizer.sgd.";
  EXPECT_EQ(Printed(JobWith({sgd + "lr=0.7"})), Printed(JobWith({"strategy.diloco={}"})));
  for (const char* plain : {"momentum=0", "dampening=0.5", "nesterov=false"}) {
    const v1::JobSpec job = JobWith({sgd + plain});
    EXPECT_FALSE(job.strategy().diloco().outer_optimizer().sgd().nesterov());
    EXPECT_EQ(Printed(ParseJob(Printed(job)).value()), Printed(job));
  }
}

TEST(JobFile, SetReplacesTheOtherChoiceAndNeedsNoQuotes) {
  const v1::JobSpec job =
      JobWith({"model.cnn={}", "name=12", "workers.labels.a.b=true", "timeouts.join=2m"});
  EXPECT_TRUE(job.model().has_cnn());
  EXPECT_EQ(job.name(), "12");
  EXPECT_EQ(job.workers().labels().at("a.b"), "true");
  EXPECT_EQ(job.timeouts().join().seconds(), 120);
  const v1::JobSpec table =
      JobWith({R"(data.csv={"path": "a", "label": "y"})", R"(data.csv.categories.b=["N", "Y"])"});
  EXPECT_EQ(table.data().csv().categories().at("b").values_size(), 2);
}

TEST(JobFile, AResolvedJobIsProto3JsonAndResolvesToItself) {
  const std::string text =
      Printed(JobWith({"seed=18446744073709551615", "workers.labels.a=b",
                       "strategy.fedavg.outer_optimizer.adam={}", "checkpoint.interval=1.5s"}));
  EXPECT_EQ(Printed(ParseJob(text).value()), text);
  v1::JobSpec theirs;
  ASSERT_OK(google::protobuf::util::JsonStringToMessage(text, &theirs));
  EXPECT_EQ(Printed(theirs), text);
}

TEST(JobFile, AnUnknownFieldInBinaryIsAnError) {
  v1::JobSpec job = JobWith({});
  job.mutable_model()->mutable_mlp()->mutable_unknown_fields()->AddVarint(99, 1);
  EXPECT_TRUE(FailsWith(ResolveJob(job), "model.mlp: field number 99"));
}

TEST(JobFile, AnyDamageGivesAJobOrAClearError) {
  const std::string sound = Printed(JobWith({"workers.labels.a=b"}));
  Random random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = sound;
    text.replace(random.Below(text.size()), random.Below(4), 1, static_cast<char>(random.Next()));
    const absl::Status status = ParseJob(text).status();
    ASSERT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
    ASSERT_EQ(Printable(status.message()), status.message());
  }
}

TEST(Report, HasZerosPlainNumbersAndNulls) {
  v1::JobStatus status;
  status.set_state(v1::JOB_STATE_QUEUED);
  status.set_samples(uint64_t{1} << 60);
  status.set_train_loss(NAN);
  EXPECT_THAT(
      PrintMessage(status, JsonStyle::kReportLine),
      AllOf(HasSubstr(R"("state":"queued")"), HasSubstr(R"("round":0,)"),
            HasSubstr(R"("samples":1152921504606846976,)"), HasSubstr(R"("train_loss":null)"),
            HasSubstr(R"("eval":null,"workers":[])"), HasSubstr(R"("rejected_updates":{})")));
}

TEST(Text, CannotSteerATerminalOrLeaveAFolder) {
  EXPECT_EQ(Printable("é\x1b[2J\n\xFF\xC2\x9B"), R"(é\x1b[2J\x0a\xff\xc2\x9b)");
  EXPECT_EQ(Slug("../../etc/My Job!"), "etc-my-job");
  EXPECT_EQ(Slug("日本"), "job");
  for (const char* id : {"", "..", "-rf", "a/b", "a b"}) EXPECT_FALSE(CheckId(id).ok()) << id;
}

TEST(Address, OnlyLoopbackNeedsNoFlag) {
  for (const char* text : {"localhost:1", "127.1.2.3:0", "[::1]:65535"}) {
    EXPECT_EQ(ParseListenAddress("--listen", text, false).value().ToString(), text);
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "127.0.0.1.example.org:1"}) {
    EXPECT_TRUE(FailsWith(ParseListenAddress("--listen", text, false), "--insecure"));
  }
  for (const char* text : {"localhost", ":1", "::1:5", "a:65536", "unix:/tmp/x:1", "http://a:1"}) {
    EXPECT_TRUE(FailsWith(ParseAddress("--listen", text), "is not HOST:PORT"));
  }
}

}  // namespace
}  // namespace regatta
