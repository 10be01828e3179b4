#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>

#include "absl/log/absl_check.h"
#include "bench/native/loads.h"
#include "common/base/heap.h"
#include "common/base/time.h"
#include "common/rpc/client.h"
#include "common/rpc/listeners.h"
#include "common/rpc/sockets.h"
#include "common/tensor/stream.h"
#include "regatta/v1/hub.grpc.pb.h"

namespace regatta {
namespace {

constexpr size_t kBytes = 256 << 20;
constexpr int kPasses = 4;

Layout OneTensor() { return {{"w", DType::kF32, {kBytes / sizeof(float)}}}; }

// As HubService::Fetch, but from memory.
class Source final : public v1::HubService::Service {
 public:
  grpc::Status Fetch(grpc::ServerContext* /*context*/, const v1::FetchRequest* /*request*/,
                     grpc::ServerWriter<v1::FetchResponse>* writer) override {
    const auto read = [this](size_t, uint64_t offset, std::span<char> out) {
      bytes_.copy(out.data(), out.size(), offset);
      return Crc32({out.data(), out.size()});
    };
    v1::FetchResponse response;
    return ToGrpc(SendTensors(OneTensor(), read, *response.mutable_chunk(),
                              [&] { return writer->Write(response); }));
  }

 private:
  const std::string bytes_ = std::string(kBytes, 1);
};

// After one pass to warm up.
template <typename Pass>
absl::Duration Timed(Pass pass) {
  pass();
  const absl::Time start = MonotonicNow();
  for (int i = 0; i < kPasses; ++i) pass();
  return MonotonicNow() - start;
}

}  // namespace

void RunTensorSource(const std::string& address, StopSignals& signals) {
  TuneHeapForServing();
  Source source;
  const auto listeners = Listeners::Start({.listen = address}, {&source}, {}).value();
  signals.AwaitStop();
}

absl::Duration TimeTensorStream(const std::string& source) {
  TuneHeapForTraining();
  const auto stub = v1::HubService::NewStub(Dial(source));
  std::string received(kBytes, 0);
  return Timed([&] {
    grpc::ClientContext context;
    context.set_wait_for_ready(true);
    const auto reader = stub->Fetch(&context, {});
    v1::FetchResponse response;
    const auto next = [&] { return reader->Read(&response) ? &response.chunk() : nullptr; };
    ABSL_CHECK_OK(ReceiveTensors(OneTensor(), next, [&](const v1::TensorChunk& chunk) {
      chunk.data().copy(&received[chunk.offset()], chunk.data().size());
      return absl::OkStatus();
    }));
    ABSL_CHECK(reader->Finish().ok());
  });
}

absl::Duration TimePlainTcp() {
  const Descriptor listener = Listen({"127.0.0.1", 0});
  const Descriptor near = BeginConnecting(LocalEnd(listener));
  for (const int fd : {listener.get(), near.get()}) fcntl(fd, F_SETFL, 0);
  const Descriptor far(accept(listener.get(), nullptr, nullptr));
  const std::string sent(kBytes, 1);
  std::string received(kBytes, 0);
  return Timed([&] {
    const std::jthread sender(
        [&] { ABSL_CHECK(std::cmp_equal(send(far.get(), sent.data(), kBytes, 0), kBytes)); });
    ABSL_CHECK(std::cmp_equal(recv(near.get(), received.data(), kBytes, MSG_WAITALL), kBytes));
  });
}

}  // namespace regatta
