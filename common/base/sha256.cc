#include "common/base/sha256.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"

namespace regatta {

Sha256::Sha256() : hash_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  ABSL_CHECK_EQ(EVP_DigestInit_ex(hash_.get(), EVP_sha256(), nullptr), 1);
}

Sha256& Sha256::Add(std::string_view bytes) {
  ABSL_CHECK_EQ(EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size()), 1);
  return *this;
}

std::string Sha256::Finish() {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  auto* out = reinterpret_cast<unsigned char*>(digest.data());
  ABSL_CHECK_EQ(EVP_DigestFinal_ex(hash_.get(), out, nullptr), 1);
  return absl::BytesToHexString(digest);
}

}  // namespace regatta
