#include "engine/agent/coordinator_link.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

// The coordinator keeps 200 lines of a report, and one may be needed to count the rest.
constexpr int kMaxWaitingLines = 199;
// The time between reports when there is nothing new to say. A worker that has files of jobs
// reports more often, to ask about those jobs.
constexpr absl::Duration kReportPeriod = absl::Seconds(5);
constexpr absl::Duration kStoredPeriod = absl::Seconds(2);
constexpr absl::Duration kOutputSpacing = absl::Milliseconds(20);

}  // namespace

CoordinatorLink::CoordinatorLink(std::string address, v1::WorkerInfo self)
    : address_(std::move(address)),
      stub_(v1::HubService::NewStub(Dial(address_))),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  report_.set_incarnation(self.incarnation());
  hello_.set_reports_regularly(true);
  *hello_.mutable_worker() = std::move(self);
  attender_ = std::thread([this] { Attend(); });
  reporter_ = std::thread([this] { SendReports(); });
}

CoordinatorLink::~CoordinatorLink() {
  attending_.Cancel();
  reporting_.Cancel();
  {
    const Lock lock(mu_);
    due_.WakeOne();
  }
  attender_.join();
  reporter_.join();
}

std::optional<v1::AttendResponse> CoordinatorLink::Take() {
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  const Lock lock(mu_);
  return std::exchange(response_, std::nullopt);
}

bool CoordinatorLink::connected() const {
  const Lock lock(mu_);
  return connected_;
}

absl::Status CoordinatorLink::refusal() const {
  const Lock lock(mu_);
  return refusal_;
}

void CoordinatorLink::OnResponse(v1::AttendResponse response) {
  const Lock lock(mu_);
  refusal_ = absl::OkStatus();
  if (!std::exchange(connected_, true)) {
    LogInfo("connected to the coordinator at ", address_);
    // The coordinator may have restarted, or have forgotten us.
    report_due_ |= report_.draining() || report_.has_failure() || !report_.stored_jobs().empty();
    due_.WakeOne();
  }
  if (response.has_assignment()) {
    hello_.set_job_id(response.assignment().job_id());
    hello_.set_slot(response.assignment().slot());
  }
  response_ = std::move(response);
  eventfd_write(wake_.get(), 1);
}

void CoordinatorLink::Attend() {
  // A cause is told once, however often it recurs.
  std::string told;
  do {
    const v1::AttendRequest hello = [this] {
      const Lock lock(mu_);
      return hello_;
    }();
    Canceller::Call call(attending_);
    const auto reader = stub_->Attend(call.context(), hello);
    for (v1::AttendResponse response; reader->Read(&response); told.clear()) OnResponse(response);
    const absl::Status status = FromGrpc(reader->Finish());
    const bool refused = absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status);
    const std::string why = ExplainFailure(status);
    const std::string cause =
        refused || why != status.message() ? why.substr(0, why.find(". ")) : "absent";
    if (!attending_.cancelled() && std::exchange(told, cause) != cause) {
      LogWarning(refused ? "refused by the coordinator at " : "no coordinator at ", address_, " (",
                 why, "); retrying");
    }
    const Lock lock(mu_);
    refusal_ = refused ? status : absl::OkStatus();
    connected_ = false;
  } while (attending_.Pause(kRetryPause));
}

void CoordinatorLink::ReportFailure(const v1::TaskFailure& failure) {
  const Lock lock(mu_);
  *report_.mutable_failure() = failure;
  report_due_ = true;
  due_.WakeOne();
}

void CoordinatorLink::ReportDraining() {
  const Lock lock(mu_);
  report_.set_draining(true);
  report_due_ = true;
  due_.WakeOne();
}

void CoordinatorLink::ReportStored(const std::vector<std::string>& job_ids) {
  const Lock lock(mu_);
  if (std::ranges::equal(job_ids, report_.stored_jobs())) return;
  report_.mutable_stored_jobs()->Assign(job_ids.begin(), job_ids.end());
  report_due_ = true;
  due_.WakeOne();
}

std::vector<v1::JobRelease> CoordinatorLink::TakeReleases() {
  const Lock lock(mu_);
  return std::exchange(releases_, {});
}

void CoordinatorLink::ReportOutput(const std::string& job_id,
                                   const std::vector<std::string>& lines) {
  if (lines.empty()) return;
  const Lock lock(mu_);
  if (report_.job_id() != job_id) report_.clear_output();
  report_.set_job_id(job_id);
  for (const std::string& line : lines) {
    if (report_.output_size() < kMaxWaitingLines) {
      report_.add_output(line);
    } else {
      ++dropped_lines_;
    }
  }
  report_due_ = true;
  due_.WakeOne();
}

bool CoordinatorLink::OutputDelivered() const {
  const Lock lock(mu_);
  return report_.output().empty() && !output_in_flight_;
}

std::optional<v1::ReportRequest> CoordinatorLink::NextReport() {
  Lock lock(mu_);
  const absl::Time next =
      MonotonicNow() + (report_.stored_jobs().empty() ? kReportPeriod : kStoredPeriod);
  while (!connected_ || (!report_due_ && MonotonicNow() < next)) {
    if (reporting_.cancelled()) return std::nullopt;
    lock.Wait(due_, connected_ ? next - MonotonicNow() : absl::Hours(1));
  }
  report_due_ = false;
  v1::ReportRequest report = report_;
  output_in_flight_ = !report.output().empty();
  report_.clear_output();
  if (const size_t dropped = std::exchange(dropped_lines_, 0); dropped > 0) {
    report.add_output(absl::StrCat("(", Counted(dropped, "line"), " dropped)"));
  }
  return report;
}

void CoordinatorLink::SendReports() {
  Backoff backoff(kRetryPause, absl::Seconds(1));
  while (const std::optional<v1::ReportRequest> report = NextReport()) {
    v1::ReportResponse response;
    const bool sent =
        stub_->Report(Canceller::Call(reporting_, kCallTimeout).context(), *report, &response).ok();
    if (sent) backoff.Reset();
    if (const Lock lock(mu_); std::exchange(output_in_flight_, false))
      eventfd_write(wake_.get(), 1);
    if (!reporting_.Pause(sent ? kOutputSpacing : backoff.Next())) return;
    const Lock lock(mu_);
    report_due_ |= !sent;
    releases_.assign(response.releases().begin(), response.releases().end());
  }
}

}  // namespace regatta
