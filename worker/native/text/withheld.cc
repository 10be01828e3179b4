#include "worker/native/text/withheld.h"

#include <atomic>

namespace regatta {
namespace {

std::atomic<bool> data_is_withheld = false;

}  // namespace

void WithholdData() { data_is_withheld = true; }
bool DataIsWithheld() { return data_is_withheld; }

std::string FromData(std::string text) {
  if (data_is_withheld) text = kWithheld;
  return text;
}

}  // namespace regatta
