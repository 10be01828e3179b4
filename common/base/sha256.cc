#include "common/base/sha256.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <array>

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

std::string HmacHex(std::string_view key, std::string_view bytes) {
  std::array<unsigned char, 32> digest{};
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data(), nullptr);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

}  // namespace regatta
