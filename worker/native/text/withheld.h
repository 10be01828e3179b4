#pragma once

#include <string>
#include <string_view>

namespace regatta {

// From now on, this process quotes none of its data. A daemon's trainer calls this, since whoever
// submits a job reads the trainer's messages. The setting covers the whole process, so that no code
// that reads data can miss it.
void WithholdData();
bool DataIsWithheld();

inline constexpr std::string_view kWithheld = "[withheld by the site]";

// Every part of a message that comes out of a data file goes through this. It returns `text`, or
// kWithheld if data is withheld.
std::string FromData(std::string text);

}  // namespace regatta
