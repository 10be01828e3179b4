#include "common/base/decoder.h"

#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include <vector>

namespace regatta {

struct TextDecoder::Converter {
  icu::LocalUConverterPointer handle;
};

std::string TextDecoder::Decode(std::string_view bytes, bool last) {
  UErrorCode error = U_ZERO_ERROR;
  if (converter_ == nullptr) {
    int32_t length = 0;
    const char* marked = ucnv_detectUnicodeSignature(bytes.data(), bytes.size(), &length, &error);
    // The marks of ICU's other encodings could be plain text.
    if (marked == nullptr || !std::string_view(marked).starts_with("UTF-") || bytes[0] == '+') {
      marked = "UTF-8";
      length = 0;
    }
    bytes.remove_prefix(length);
    converter_ =
        std::make_shared<Converter>(icu::LocalUConverterPointer(ucnv_open(marked, &error)));
    ucnv_setToUCallBack(converter_->handle.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr,
                        nullptr, &error);
  }
  constexpr size_t kHeldBack = 4;
  std::vector<UChar> units(bytes.size() + kHeldBack);
  UChar* end = units.data();
  const char* from = bytes.data();
  ucnv_toUnicode(converter_->handle.getAlias(), &end, end + units.size(), &from,
                 from + bytes.size(), nullptr, static_cast<UBool>(last), &error);
  std::string text;
  icu::UnicodeString(/*isTerminated=*/0, units.data(), end - units.data()).toUTF8String(text);
  if (U_FAILURE(error)) text += '\0';
  return text;
}

}  // namespace regatta
