#include "worker/native/data/fetch.h"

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
constexpr int64_t kReceiveBytes = 512 << 10;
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
  // The update fails if any one source does, which need not be the one that has the package.
  with_own_lists({"update"}).IgnoreError();
  return with_own_lists({"download", package});
}

// One libcurl transfer, with the settings that all our transfers share.
class Transfer {
 public:
  Transfer(const std::string& url, const char* protocols, int64_t patience_seconds) {
    Set(CURLOPT_URL, url.c_str());
    Set(CURLOPT_PROTOCOLS_STR, protocols);
    Set(CURLOPT_REDIR_PROTOCOLS_STR, "http,https");
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_CONNECTTIMEOUT, patience_seconds);
    Set(CURLOPT_LOW_SPEED_LIMIT, 1000L);
    Set(CURLOPT_LOW_SPEED_TIME, patience_seconds);
    Set(CURLOPT_ERRORBUFFER, detail_.data());
    // libcurl's default CA bundle is in the environment that it was built in, which an installed
    // package lacks.
    for (const char* bundle : {"/etc/ssl/ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt",
                               "/etc/ssl/certs/ca-certificates.crt"}) {
      if (Exists(bundle)) Set(CURLOPT_CAINFO, bundle);
    }
    if (const char* bundle = std::getenv("SSL_CERT_FILE")) Set(CURLOPT_CAINFO, bundle);
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { curl_easy_cleanup(curl_); }

  template <typename Value>
  void Set(CURLoption option, Value value) {
    curl_easy_setopt(curl_, option, value);
  }

  absl::Status Perform() {
    const CURLcode code = curl_easy_perform(curl_);
    if (code == CURLE_OK) return absl::OkStatus();
    const bool lasting = code == CURLE_URL_MALFORMAT || code == CURLE_UNSUPPORTED_PROTOCOL ||
                         code == CURLE_PEER_FAILED_VERIFICATION ||
                         code == CURLE_SSL_CACERT_BADFILE || code == CURLE_TOO_MANY_REDIRECTS;
    return {lasting ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kUnavailable,
            detail_[0] == '\0' ? curl_easy_strerror(code) : detail_.data()};
  }

  int64_t Code() const {
    int64_t code = 0;
    curl_easy_getinfo(curl_, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  HttpReply Reply() const {
    HttpReply reply;
    reply.code = Code();
    for (curl_header* header = nullptr;
         (header = curl_easy_nextheader(curl_, CURLH_HEADER, -1, header)) != nullptr;) {
      reply.headers[absl::AsciiStrToLower(header->name)] = header->value;
    }
    const char* location = nullptr;
    curl_easy_getinfo(curl_, CURLINFO_REDIRECT_URL, &location);
    if (location != nullptr) reply.location = location;
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl_, CURLINFO_RETRY_AFTER, &seconds);
    reply.retry_after = absl::Seconds(seconds);
    return reply;
  }

 private:
  CURL* curl_ = curl_easy_init();
  std::array<char, CURL_ERROR_SIZE> detail_{};
};

// The scheme, host and port. Empty for a bad URL.
std::string OriginOf(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
    absl::StrAppend(&origin, absl::AsciiStrToLower(text), " ");
    curl_free(text);
  }
  return origin;
}

absl::StatusOr<HttpReply> Send(Transfer& transfer, const HttpRequest& request) {
  if (!request.bearer_token.empty()) {
    // libcurl itself withholds the token from other origins.
    transfer.Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    transfer.Set(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
  }
  const curl_xferinfo_callback progress = [](void* sent, auto... /*counts*/) {
    static_cast<const HttpRequest*>(sent)->tick();
    return 0;
  };
  transfer.Set(CURLOPT_USERAGENT, "regatta");
  transfer.Set(CURLOPT_NOPROGRESS, 0L);
  transfer.Set(CURLOPT_XFERINFOFUNCTION, progress);
  transfer.Set(CURLOPT_XFERINFODATA, &request);
  RETURN_IF_ERROR(transfer.Perform());
  HttpReply reply = transfer.Reply();
  const std::string origin = OriginOf(reply.location);
  reply.same_origin = !origin.empty() && origin == OriginOf(request.url);
  return reply;
}

}  // namespace

absl::Status Download(const std::string& url, const Path& out) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(out.c_str(), "wbe"), std::fclose);
  if (file == nullptr) return absl::UnavailableError(FileError(errno, "write", out).message());
  Transfer transfer(url, "http,https,file", kPatienceSeconds);
  transfer.Set(CURLOPT_FOLLOWLOCATION, 1L);
  transfer.Set(CURLOPT_FAILONERROR, 1L);
  transfer.Set(CURLOPT_MAXFILESIZE_LARGE, kMaxDownloadBytes);
  transfer.Set(CURLOPT_WRITEDATA, file.get());
  if (const absl::Status sent = transfer.Perform(); !sent.ok()) {
    return absl::UnavailableError(sent.message());
  }
  if (std::fflush(file.get()) != 0)
    return absl::UnavailableError(FileError(errno, "write", out).message());
  return absl::OkStatus();
}

absl::StatusOr<HttpReply> HttpHead(const HttpRequest& request) {
  Transfer transfer(request.url, "http,https", absl::ToInt64Seconds(request.patience));
  transfer.Set(CURLOPT_NOBODY, 1L);
  transfer.Set(CURLOPT_TIMEOUT, absl::ToInt64Seconds(request.patience));
  return Send(transfer, request);
}

absl::StatusOr<HttpReply> HttpGet(const HttpRequest& request, uint64_t from,
                                  const Receiver& receive) {
  Transfer transfer(request.url, "http,https", absl::ToInt64Seconds(request.patience));
  absl::Status taken;
  uint64_t received = 0;
  auto take = [&](std::string_view bytes) {
    // The body of an error is not the file.
    const int64_t code = transfer.Code();
    if (code != 200 && code != 206) return true;
    taken = receive((code == 206 ? from : 0) + received, bytes);
    received += bytes.size();
    return taken.ok();
  };
  const curl_write_callback write = [](char* bytes, size_t /*one*/, size_t size, void* taker) {
    return (*static_cast<decltype(take)*>(taker))({bytes, size}) ? size : CURL_WRITEFUNC_ERROR;
  };
  transfer.Set(CURLOPT_FOLLOWLOCATION, 1L);
  transfer.Set(CURLOPT_BUFFERSIZE, kReceiveBytes);
  transfer.Set(CURLOPT_WRITEFUNCTION, write);
  transfer.Set(CURLOPT_WRITEDATA, &take);
  if (from > 0) transfer.Set(CURLOPT_RANGE, absl::StrCat(from, "-").c_str());
  absl::StatusOr<HttpReply> reply = Send(transfer, request);
  RETURN_IF_ERROR(taken);
  return reply;
}

std::string EscapeForUrl(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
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
