#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace regatta {

class Sha256 {
 public:
  Sha256();

  Sha256& Add(std::string_view bytes);
  // Gives the digest in hexadecimal. Nothing can be added afterwards.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> hash_;
};

inline std::string Sha256Hex(std::string_view bytes) { return Sha256().Add(bytes).Finish(); }

// HMAC-SHA256, in hexadecimal.
std::string HmacHex(std::string_view key, std::string_view bytes);

}  // namespace regatta
