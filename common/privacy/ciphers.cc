#include "common/privacy/ciphers.h"

#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>

#include <algorithm>

#include "absl/log/absl_check.h"

namespace regatta {
namespace {

constexpr int kTagBytes = 16;

using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using KeyContext = std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)>;
using Cipher = std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)>;

const unsigned char* In(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}
unsigned char* Out(void* bytes) { return static_cast<unsigned char*>(bytes); }
int Length(std::string_view bytes) { return static_cast<int>(bytes.size()); }

Key PrivateKey(std::string_view bytes) {
  Key key(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, In(bytes), bytes.size()),
          EVP_PKEY_free);
  ABSL_CHECK(key != nullptr);
  return key;
}

// `nonce` is the first byte of an IV that is zero otherwise.
Cipher StartCipher(const EVP_CIPHER* kind, std::string_view key, uint8_t nonce, bool encrypt) {
  const std::array<unsigned char, 16> iv = {nonce};
  Cipher cipher(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  ABSL_CHECK_EQ(key.size(), kKeyBytes);
  ABSL_CHECK_EQ(EVP_CipherInit_ex(cipher.get(), kind, nullptr, In(key), iv.data(), encrypt), 1);
  return cipher;
}

void ApplyInPlace(EVP_CIPHER_CTX* cipher, void* bytes, size_t count) {
  int written = 0;
  ABSL_CHECK_EQ(EVP_CipherUpdate(cipher, Out(bytes), &written, Out(bytes), static_cast<int>(count)),
                1);
}

}  // namespace

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  ABSL_CHECK_EQ(RAND_priv_bytes(Out(bytes.data()), Length(bytes)), 1);
  return bytes;
}

uint64_t Noise::Bits::operator()() {
  if (left == 0) {
    ABSL_CHECK_EQ(RAND_priv_bytes(Out(words.data()), sizeof words), 1);
    left = words.size();
  }
  return words[--left];
}

double Noise::Next() { return deviation_ * std::clamp(normal_(bits_), -kFurthest, kFurthest); }

std::string PublicKeyOf(std::string_view private_key) {
  std::string key(kKeyBytes, '\0');
  size_t size = key.size();
  ABSL_CHECK_EQ(EVP_PKEY_get_raw_public_key(PrivateKey(private_key).get(), Out(key.data()), &size),
                1);
  return key;
}

std::optional<std::string> Agree(std::string_view private_key, std::string_view public_key) {
  const Key own = PrivateKey(private_key);
  const Key peer(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, In(public_key), public_key.size()),
      EVP_PKEY_free);
  const KeyContext context(EVP_PKEY_CTX_new(own.get(), nullptr), EVP_PKEY_CTX_free);
  std::string secret(kKeyBytes, '\0');
  size_t size = secret.size();
  if (peer == nullptr || EVP_PKEY_derive_init(context.get()) != 1 ||
      EVP_PKEY_derive_set_peer(context.get(), peer.get()) != 1 ||
      EVP_PKEY_derive(context.get(), Out(secret.data()), &size) != 1)
    return std::nullopt;
  return secret;
}

std::string DeriveKey(std::string_view secret, std::string_view purpose) {
  const KeyContext context(EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr), EVP_PKEY_CTX_free);
  std::string key(kKeyBytes, '\0');
  size_t size = key.size();
  ABSL_CHECK(EVP_PKEY_derive_init(context.get()) == 1 &&
             EVP_PKEY_CTX_set_hkdf_md(context.get(), EVP_sha256()) == 1 &&
             EVP_PKEY_CTX_set1_hkdf_key(context.get(), In(secret), Length(secret)) == 1 &&
             EVP_PKEY_CTX_add1_hkdf_info(context.get(), In(purpose), Length(purpose)) == 1 &&
             EVP_PKEY_derive(context.get(), Out(key.data()), &size) == 1);
  return key;
}

std::string Seal(std::string_view key, std::string_view message) {
  const Cipher cipher = StartCipher(EVP_aes_256_gcm(), key, 0, /*encrypt=*/true);
  std::string sealed = std::string(message) + std::string(kTagBytes, '\0');
  char* tag = &sealed[message.size()];
  ApplyInPlace(cipher.get(), sealed.data(), message.size());
  int written = 0;
  ABSL_CHECK(EVP_CipherFinal_ex(cipher.get(), Out(tag), &written) == 1 &&
             EVP_CIPHER_CTX_ctrl(cipher.get(), EVP_CTRL_GCM_GET_TAG, kTagBytes, tag) == 1);
  return sealed;
}

std::optional<std::string> Unseal(std::string_view key, std::string_view sealed) {
  if (sealed.size() < kTagBytes) return std::nullopt;
  const Cipher cipher = StartCipher(EVP_aes_256_gcm(), key, 0, /*encrypt=*/false);
  std::string message(sealed.substr(0, sealed.size() - kTagBytes));
  std::string tag(sealed.substr(message.size()));
  ApplyInPlace(cipher.get(), message.data(), message.size());
  int written = 0;
  if (EVP_CIPHER_CTX_ctrl(cipher.get(), EVP_CTRL_GCM_SET_TAG, kTagBytes, tag.data()) != 1 ||
      EVP_CipherFinal_ex(cipher.get(), Out(tag.data()), &written) != 1)
    return std::nullopt;
  return message;
}

Keystream::Keystream(std::string_view key, uint8_t stream)
    : cipher_(StartCipher(EVP_aes_256_ctr(), key, stream, /*encrypt=*/true)) {}

void Keystream::Next(std::span<uint32_t> words) {
  std::ranges::fill(words, 0);
  ApplyInPlace(cipher_.get(), words.data(), words.size_bytes());
}

}  // namespace regatta
