#include "worker/data/fetch.h"

#include <curl/curl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr curl_off_t kMaxDownloadBytes = 256 << 20;
constexpr int64_t kPatienceSeconds = 30;
constexpr absl::Duration kToolTimeout = absl::Minutes(5);

// Runs a program in `folder`. On failure, the error holds the end of its output.
absl::Status RunTool(const std::vector<std::string>& command, const Path& folder) {
  ASSIGN_OR_RETURN(const File log, File::Create(folder / "log"));
  ASSIGN_OR_RETURN(const std::unique_ptr<Child> child,
                   Child::Start({.command = command,
                                 .descriptors = {{log.descriptor(), STDOUT_FILENO},
                                                 {log.descriptor(), STDERR_FILENO}},
                                 .working_folder = folder}));
  const std::optional<int> status = child->Await(kToolTimeout);
  if (status == 0) return absl::OkStatus();
  const std::string output = ReadWholeFile(folder / "log", 1 << 20).value_or("");
  const std::string_view text = absl::StripTrailingAsciiWhitespace(output);
  return absl::UnavailableError(absl::StrCat(command[0], " ",
                                             status ? DescribeExit(*status) : "timed out", ": ",
                                             Printable(text.substr(text.rfind('\n') + 1), 200)));
}

absl::Status DownloadPackage(const std::string& package, const Path& folder) {
  absl::Status direct = RunTool({"apt-get", "download", package}, folder);
  if (!absl::IsUnavailable(direct)) return direct;
  // The system's package lists are missing or stale, and only root may update those.
  RETURN_IF_ERROR(MakeFolders(folder / "lists/partial"));
  const auto with_own_lists = [&](const std::vector<std::string>& action) {
    std::vector<std::string> command = {"apt-get",
                                        "-oDir::State::Lists=" + (folder / "lists").string(),
                                        "-oDir::Cache=" + folder.string(), "-oDebug::NoLocking=1"};
    command.insert(command.end(), action.begin(), action.end());
    return RunTool(command, folder);
  };
  // It fails if any one source does, which need not be the one that has the package.
  with_own_lists({"update"}).IgnoreError();
  return with_own_lists({"download", package});
}

}  // namespace

absl::Status Download(const std::string& url, const Path& out) {
  const std::unique_ptr<CURL, void (*)(CURL*)> owner(curl_easy_init(), curl_easy_cleanup);
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(out.c_str(), "wbe"), std::fclose);
  if (file == nullptr) return absl::UnavailableError(FileError(errno, "write", out).message());
  CURL* curl = owner.get();
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https,file");
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1000L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, kMaxDownloadBytes);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, file.get());
  if (const char* bundle = std::getenv("SSL_CERT_FILE"))
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  const CURLcode code = curl_easy_perform(curl);
  if (code != CURLE_OK) {
    return absl::UnavailableError(detail[0] == '\0' ? curl_easy_strerror(code) : detail.data());
  }
  if (std::fflush(file.get()) != 0)
    return absl::UnavailableError(FileError(errno, "write", out).message());
  return absl::OkStatus();
}

absl::Status UnpackDebianPackage(const std::string& package, const Path& folder) {
  if (const absl::Status got = DownloadPackage(package, folder); !got.ok()) {
    return absl::UnavailableError(got.message());
  }
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().extension() != ".deb") continue;
    const absl::Status unpacked = RunTool({"dpkg-deb", "--extract", entry.path(), "root"}, folder);
    return unpacked.ok() ? unpacked : absl::UnavailableError(unpacked.message());
  }
  return absl::UnavailableError("apt-get left no package.");
}

}  // namespace regatta
