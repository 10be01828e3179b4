#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace regatta {

// What to say at the place where a file stops being text.
inline constexpr std::string_view kNotText =
    "this is neither UTF-8 nor UTF-16 with a byte order mark, or has a NUL. Save the file as "
    "UTF-8 text.";

// Turns a file's bytes into UTF-8, a block at a time. The bytes are taken to be UTF-8, unless a
// byte order mark at their start says otherwise. The mark is dropped.
class TextDecoder {
 public:
  // A character that is cut off at the end of `bytes` waits for the next call. The first invalid
  // character becomes a NUL, which no text has, and ends the result.
  std::string Decode(std::string_view bytes, bool last);

 private:
  struct Converter;
  std::shared_ptr<Converter> converter_;
};

}  // namespace regatta
