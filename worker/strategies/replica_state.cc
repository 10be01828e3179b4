#include "worker/strategies/replica_state.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/training/state.h"

namespace regatta {
namespace {

// What a source sends first.
struct Header {
  int64_t course_bytes = 0;
  uint32_t layout_crc = 0;
  uint32_t values_crc = 0;
};
constexpr int64_t kMaxCourseBytes = 1 << 30;

uint32_t CrcOf(const State& state) {
  uint32_t crc = 0;
  for (const NamedTensor& tensor : state) {
    const State host = OnHost({tensor});
    crc = Crc32({BytesOf(host[0]).data(), BytesOf(host[0]).size()}, crc);
  }
  return crc;
}

uint32_t CrcOf(const Layout& layout) { return Crc32(ToProto(layout).SerializeAsString()); }

NamedTensor Blank(int64_t bytes) { return {"", at::empty({bytes}, at::kByte)}; }

}  // namespace

ReplicaState::ReplicaState(const v1::JobSpec& spec, v1::DataSummary data, Learner& learner)
    : spec_(spec), data_(std::move(data)), learner_(learner), strategy_(MakeStrategy()) {}

std::unique_ptr<MeshStrategy> ReplicaState::MakeStrategy() const {
  return spec_.strategy().has_ddp() ? MakeDdp(spec_, learner_) : MakeLocalSteps(spec_, learner_);
}

uint32_t ReplicaState::Digest() const {
  State shared = strategy_->Committed();
  std::erase_if(shared, [](const NamedTensor& t) { return t.role == v1::TENSOR_ROLE_INNER_STATE; });
  return CrcOf(shared);
}

absl::Status ReplicaState::Load(const State& tensors, internal::CourseState course) {
  Forget();
  strategy_.reset();
  strategy_ = MakeStrategy();
  RETURN_IF_ERROR(Prefixed("the job's model does not fit this worker's",
                           LoadState(tensors, strategy_->Committed())));
  strategy_->Rewind();
  course_ = std::make_unique<Course>(spec_, data_, std::move(course));
  return absl::OkStatus();
}

absl::StatusOr<bool> ReplicaState::Commit(const v1::Attempt& attempt, const v1::Verdict& verdict,
                                          absl::Duration elapsed) {
  // If the strategy fails, no version is held.
  std::unique_ptr<Course> course = std::move(course_);
  uint64_t samples = 0;
  for (const v1::Contribution& part : verdict.contributions()) samples += part.samples();
  if (!course->reviewing() && samples > 0) {
    RETURN_IF_ERROR(strategy_->Apply(samples, course->progress().round() + 1));
  }
  course_ = std::move(course);
  return course_->Commit(attempt, verdict, elapsed, absl::Now());
}

void ReplicaState::SendTo(int rank, Group& group) const {
  State host = OnHost(strategy_->Committed());
  Header header{.course_bytes = static_cast<int64_t>(course_->state().ByteSizeLong()),
                .layout_crc = CrcOf(LayoutOf(host))};
  host.push_back(Blank(header.course_bytes));
  std::ranges::copy(course_->state().SerializeAsString(), BytesOf(host.back()).begin());
  header.values_crc = CrcOf(host);
  const NamedTensor first = Blank(sizeof(header));
  std::memcpy(first.value.data_ptr(), &header, sizeof(header));
  group.Send(first.value, rank);
  for (const NamedTensor& tensor : host) group.Send(tensor.value, rank);
}

absl::Status ReplicaState::ReceiveFrom(int rank, Group& group) {
  const NamedTensor first = Blank(sizeof(Header));
  group.Receive(first.value, rank);
  RETURN_IF_ERROR(group.Await());
  Header header;
  std::memcpy(&header, first.value.data_ptr(), sizeof(header));
  const Layout layout = LayoutOf(strategy_->Committed());
  if (header.layout_crc != CrcOf(layout) || header.course_bytes < 0 ||
      header.course_bytes > kMaxCourseBytes) {
    return absl::FailedPreconditionError(
        "its peer's state has other tensors than its own. Run one version on every worker.");
  }
  State host = AllocateOnHost(layout);
  host.push_back(Blank(header.course_bytes));
  for (const NamedTensor& tensor : host) group.Receive(tensor.value, rank);
  RETURN_IF_ERROR(group.Await());
  // A source that has gone on without us may have changed the tensors as they were sent.
  const std::span<char> bytes = BytesOf(host.back());
  internal::CourseState course;
  if (CrcOf(host) != header.values_crc || !course.ParseFromString({bytes.data(), bytes.size()})) {
    return absl::UnavailableError("its peer's state arrived damaged");
  }
  host.pop_back();
  return Load(host, std::move(course));
}

}  // namespace regatta
