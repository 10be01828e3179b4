// What secure aggregation needs of OpenSSL. Every key and secret has kKeyBytes.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>

struct evp_cipher_ctx_st;

namespace regatta {

inline constexpr size_t kKeyBytes = 32;

// From the system's generator.
std::string RandomBytes(size_t count);

// Gaussian noise from the same source. It never depends on a job's seed, which every site knows.
class Noise {
 public:
  // No draw is further than this many deviations from zero. Without that clamp, one draw in 10^23
  // would be.
  static constexpr double kFurthest = 10;

  explicit Noise(double deviation) : deviation_(deviation) {}
  double Next();

 private:
  // A generator in the standard library's sense.
  struct Bits {
    using result_type = uint64_t;                  // NOLINT(readability-identifier-naming)
    static constexpr uint64_t min() { return 0; }  // NOLINT(readability-identifier-naming)
    static constexpr uint64_t max() {              // NOLINT(readability-identifier-naming)
      return std::numeric_limits<uint64_t>::max();
    }
    uint64_t operator()();

    std::array<uint64_t, 4096> words = {};
    size_t left = 0;
  };

  double deviation_;
  Bits bits_;
  std::normal_distribution<double> normal_;
};

// X25519. Any random bytes are a private key.
std::string PublicKeyOf(std::string_view private_key);
// The secret that two parties have in common. Nothing if `public_key` is not a valid key.
std::optional<std::string> Agree(std::string_view private_key, std::string_view public_key);
// HKDF-SHA256: a key for one purpose.
std::string DeriveKey(std::string_view secret, std::string_view purpose);

// AES-256-GCM with a nonce of zeros, so a key may seal only one message.
std::string Seal(std::string_view key, std::string_view message);
// Nothing if it was sealed with another key, or has been changed.
std::optional<std::string> Unseal(std::string_view key, std::string_view sealed);

// AES-256-CTR's stream, as little-endian words. One key has 256 separate streams.
class Keystream {
 public:
  Keystream(std::string_view key, uint8_t stream);
  void Next(std::span<uint32_t> words);

 private:
  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> cipher_;
};

}  // namespace regatta
