#include <poll.h>

#include <thread>

#include "absl/strings/str_format.h"
#include "bench/native/loads.h"
#include "common/job/traits.h"
#include "common/tensor/layout.h"
#include "engine/agent/coordinator_link.h"
#include "engine/agent/heartbeat.h"

namespace regatta {
namespace {

// Whether the coordinator took the result.
bool Work(v1::HubService::Stub& hub, const v1::Task& task) {
  v1::SubmitRequest first;
  *first.mutable_result()->mutable_ref() = task.ref();
  v1::DataSummary& data = *first.mutable_result()->mutable_data();
  data.add_shape(1);
  data.set_classes(2);
  data.set_train_samples(1 << 20);
  v1::SubmitRequest later;
  later.mutable_chunk()->set_data(std::string(sizeof(float), '\0'));
  later.mutable_chunk()->set_crc32(Crc32(later.chunk().data()));
  if (task.has_train()) {
    grpc::ClientContext context;
    v1::FetchRequest request;
    *request.mutable_ref() = task.ref();
    const auto reader = hub.Fetch(&context, request);
    for (v1::FetchResponse response; reader->Read(&response);)
      *later.mutable_chunk() = response.chunk();
    if (!reader->Finish().ok()) return false;
    first.mutable_result()->set_samples(1);
  }
  if (task.has_train() || task.has_initialize())
    *first.mutable_layout() = ToProto(Layout{{"w", DType::kF32, {1}}});
  grpc::ClientContext context;
  v1::SubmitResponse response;
  const auto writer = hub.Submit(&context, &response);
  if (writer->Write(first) && first.has_layout()) writer->Write(later);
  writer->WritesDone();
  return writer->Finish().ok();
}

// With a real worker's three connections.
[[noreturn]] void Serve(const std::string& coordinator, uint32_t number) {
  v1::WorkerInfo self;
  self.set_id(absl::StrFormat("light-%05d", number));
  self.set_incarnation(number + 1);
  for (const std::string& capability : KnownCapabilities()) self.add_capabilities(capability);
  v1::Member member;
  member.set_id(self.id());
  member.set_incarnation(self.incarnation());
  Heartbeat heartbeat(coordinator, member);
  CoordinatorLink link(coordinator, self);
  const auto hub = v1::HubService::NewStub(Dial(coordinator));
  for (v1::TaskRef done;;) {
    pollfd wanted{.fd = link.descriptor(), .events = POLLIN, .revents = 0};
    poll(&wanted, 1, -1);
    const std::optional<v1::AttendResponse> response = link.Take();
    if (!response || !response->has_assignment()) continue;
    const v1::Assignment& assignment = response->assignment();
    member.mutable_claim()->set_job_id(assignment.job_id());
    member.mutable_claim()->set_generation(assignment.generation());
    member.mutable_claim()->set_min_members(assignment.job().workers().min());
    heartbeat.Update(member);
    if (assignment.has_task() && !SameTask(assignment.task().ref(), done) &&
        Work(*hub, assignment.task()))
      done = assignment.task().ref();
  }
}

}  // namespace

void RunLightWorkers(const std::string& coordinator, uint32_t count, StopSignals& signals) {
  for (uint32_t number = 0; number < count; ++number)
    std::thread(Serve, coordinator, number).detach();
  signals.AwaitStop();
}

}  // namespace regatta
