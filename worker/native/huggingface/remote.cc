#include "worker/native/huggingface/remote.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/log.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/huggingface/retries.h"

namespace regatta {
namespace {

constexpr int kMaxRedirects = 10;
// This leaves room for a suffix, within the 255 bytes of a file's name.
constexpr size_t kMaxNameBytes = 200;
constexpr size_t kHashBytes = 1 << 20;
constexpr uint64_t kAnnouncedBytes = 16 << 20;

bool IsHex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string Header(const HttpReply& reply, const std::string& name) {
  const auto found = reply.headers.find(name);
  return found == reply.headers.end() ? "" : found->second;
}

absl::Status Unreached(const HubSettings& settings, const absl::Status& failure) {
  return {failure.code(),
          absl::StrCat("cannot reach the hub at ", Printable(settings.endpoint), " (",
                       Printable(failure.message()), "). Check the network and HF_ENDPOINT.")};
}

absl::Status Refusal(const HubSettings& settings, const HttpReply& reply) {
  const std::string error = Header(reply, "x-error-code");
  const std::string answer = absl::StrCat("the hub answered HTTP ", reply.code);
  std::string token = settings.token.empty() ? "set HF_TOKEN to a token that may read it"
                                             : "check that your token (HF_TOKEN) may read it";
  if (reply.code == 401 && !settings.token.empty()) {
    token += ". The token of a browser login expires, so give a worker an access token";
  }
  if (IsPassingRefusal(reply.code)) {
    return absl::UnavailableError(absl::StrCat(answer, ". Try again later."));
  }
  if (error == "GatedRepo") {
    return absl::FailedPreconditionError(
        absl::StrCat("the model is gated. Accept its terms on its page, and ", token, "."));
  }
  if (reply.code == 401 || reply.code == 403 || reply.code == 404) {
    return absl::FailedPreconditionError(absl::StrCat(
        answer, ": the repository does not exist, or is private. Check its name, or ", token, "."));
  }
  return absl::FailedPreconditionError(absl::StrCat(answer, ". Check HF_ENDPOINT."));
}

// Whether a redirect must be followed to learn the file's commit, etag and size. A renamed
// repository redirects within the hub, and a mirror may redirect to the hub. A redirect to a file's
// store carries those facts itself, wherever that store is.
bool LeadsToFacts(const HttpReply& reply) {
  return !reply.location.empty() && !reply.headers.contains("x-linked-etag") &&
         (reply.same_origin || !reply.headers.contains("x-repo-commit"));
}

// Reads the file's etag and size. For a large file they are in the X-Linked headers of a redirect
// to its store.
absl::Status ReadFacts(const HttpReply& reply, RemoteFile& file) {
  std::string etag = Header(reply, "x-linked-etag");
  if (etag.empty()) etag = Header(reply, "etag");
  file.etag = absl::StripSuffix(absl::StripPrefix(absl::StripPrefix(etag, "W/"), "\""), "\"");
  std::string size = Header(reply, "x-linked-size");
  if (size.empty() && reply.location.empty()) size = Header(reply, "content-length");
  if (uint64_t bytes = 0; absl::SimpleAtoi(size, &bytes)) file.size = bytes;
  if (IsCommit(file.commit) && IsPlainName(file.etag)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the answer about ", file.name, " has the commit ", Quoted(file.commit), " and the etag ",
      Quoted(etag), ", which are not a hub's. Check HF_ENDPOINT and any proxy."));
}

absl::StatusOr<std::string> DigestOf(const File& file, uint64_t bytes,
                                     const std::function<void()>& tick) {
  Sha256 hash;
  std::string piece;
  for (uint64_t offset = 0; offset < bytes; offset += piece.size()) {
    piece.resize(std::min(kHashBytes, bytes - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, piece));
    hash.Add(piece);
    tick();
  }
  return hash.Finish();
}

absl::Status Verify(const RemoteFile& expected, const Path& path,
                    const std::function<void()>& tick) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const uint64_t bytes, file.Size());
  if (bytes != expected.size.value_or(bytes)) {
    return absl::UnavailableError(absl::StrCat(expected.name, " arrived with ", bytes,
                                               " bytes instead of ", expected.size.value_or(0),
                                               ". Try again."));
  }
  if (!IsHex(expected.etag, 64)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string digest, DigestOf(file, bytes, tick));
  if (digest == expected.etag) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(expected.name, " arrived damaged: it fails its checksum. Try again."));
}

}  // namespace

bool IsCommit(std::string_view revision) { return IsHex(revision, 40); }

bool IsPlainName(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameBytes && name != "." && name != ".." &&
         std::ranges::none_of(name, [](char c) { return c == '/' || absl::ascii_iscntrl(c); });
}

Remote::Remote(HubSettings settings, std::string repository, std::function<void()> tick)
    : settings_(std::move(settings)), repository_(std::move(repository)), tick_(std::move(tick)) {}

std::string Remote::UrlOf(const std::string& revision, const std::string& name) const {
  return absl::StrCat(settings_.endpoint, "/", repository_, "/resolve/", EscapeForUrl(revision),
                      "/", EscapeForUrl(name));
}

absl::StatusOr<HttpReply> Remote::Head(const std::string& url) const {
  HttpRequest request{url, settings_.token, settings_.describe_patience, tick_};
  absl::StatusOr<HttpReply> reply = HttpHead(request);
  for (int hops = 0; reply.ok() && LeadsToFacts(*reply) && hops < kMaxRedirects; ++hops) {
    if (!reply->same_origin) request.bearer_token.clear();
    request.url = reply->location;
    reply = HttpHead(request);
  }
  return reply;
}

absl::StatusOr<RemoteFile> Remote::Describe(const std::string& revision,
                                            const std::string& name) const {
  Retries retries(settings_.retry, tick_);
  absl::StatusOr<HttpReply> reply = Head(UrlOf(revision, name));
  while (retries.Await(reply)) reply = Head(UrlOf(revision, name));
  if (!reply.ok()) return Unreached(settings_, reply.status());
  const std::string error = Header(*reply, "x-error-code");
  if (error == "RevisionNotFound") {
    return absl::NotFoundError(absl::StrCat("it has no revision ", Quoted(revision),
                                            ". Name one of its branches, tags or commits."));
  }
  RemoteFile file;
  file.name = name;
  file.surely_absent = error == "EntryNotFound";
  if (file.surely_absent || (reply->code == 404 && error.empty())) return file;
  if (reply->code >= 400 || LeadsToFacts(*reply)) return Refusal(settings_, *reply);
  file.commit = Header(*reply, "x-repo-commit");
  RETURN_IF_ERROR(ReadFacts(*reply, file));
  if (IsCommit(revision) && file.commit != revision) {
    return absl::FailedPreconditionError(absl::StrCat("the hub offers ", name, " of commit ",
                                                      file.commit, " for ", revision,
                                                      ". Check HF_ENDPOINT."));
  }
  return file;
}

// Where there are no locks, other processes may be writing the same bytes to `partial`. So it is
// written over, and not emptied first.
absl::Status Remote::Receive(const RemoteFile& file, const Path& partial, uint64_t from) const {
  ASSIGN_OR_RETURN(File out, File::OpenLocked(partial, /*wait=*/true));
  absl::Status written;
  uint64_t end = from;
  const Receiver write = [&](uint64_t offset, std::string_view bytes) {
    end = offset + bytes.size();
    written = end <= file.size.value_or(UINT64_MAX)
                  ? out.WriteAt(offset, bytes)
                  : absl::UnavailableError(file.name + " is longer than announced. Try again.");
    return written;
  };
  const HttpRequest request{UrlOf(file.commit, file.name), settings_.token,
                            settings_.download_patience, tick_};
  Retries retries(settings_.retry, tick_);
  absl::StatusOr<HttpReply> reply;
  uint64_t furthest = from;
  do {
    reply = HttpGet(request, end, write);
    RETURN_IF_ERROR(written);
    if (end > furthest) retries.NoteProgress();
    furthest = std::max(furthest, end);
  } while (retries.Await(reply));
  if (!reply.ok()) return Prefixed(file.name, Unreached(settings_, reply.status()));
  if (reply->code != 200 && reply->code != 206) {
    return Prefixed(file.name, Refusal(settings_, *reply));
  }
  // An earlier attempt may have left more than this.
  if (ftruncate(out.descriptor(), static_cast<off_t>(end)) == 0) return absl::OkStatus();
  return FileError(errno, "write", partial);
}

absl::Status Remote::Download(const RemoteFile& file, const Path& partial) const {
  const uint64_t size = file.size.value_or(0);
  std::error_code absent;
  uint64_t have = std::filesystem::file_size(partial, absent);
  if (absent || !IsHex(file.etag, 64) || have > size) have = 0;
  if (size >= kAnnouncedBytes) {
    LogInfo("downloading ", file.name, " of ", repository_, ": ", FormatBytes(size - have));
  }
  if (have == 0 || have < size) RETURN_IF_ERROR(Receive(file, partial, have));
  absl::Status verified = Verify(file, partial, tick_);
  if (!verified.ok()) Discard(partial);
  return verified;
}

}  // namespace regatta
