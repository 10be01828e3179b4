// X.509 certificates and their keys, as PEM text.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace regatta {

struct KeyPair {
  std::string certificate;
  std::string key;
};

struct Subject {
  std::string name;
  absl::Time expires;
  // The names and addresses that it may serve. With none, it can only be a client.
  std::vector<std::string> hosts = {};
};

// If the subject has hosts, this makes a server's certificate, and otherwise an authority's.
absl::StatusOr<KeyPair> MakeSelfSigned(const Subject& subject);
absl::StatusOr<KeyPair> Issue(const KeyPair& authority, const Subject& subject);

// When the first certificate in the text expires. InvalidArgument if there is none.
absl::StatusOr<absl::Time> ExpiryOf(const std::string& certificate);
// InvalidArgument unless the key is the certificate's, and has no password.
absl::Status CheckPair(const KeyPair& pair);

}  // namespace regatta
