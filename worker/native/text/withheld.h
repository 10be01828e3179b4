#pragma once

#include <string>
#include <string_view>

namespace regatta {

// From now on, this process quotes none of its data. A daemon's trainer calls it, since whoever
// submits a job reads its messages. It is for the whole process so that no reader can miss it.
void WithholdData();
bool DataIsWithheld();

inline constexpr std::string_view kWithheld = "[withheld by the site]";

// For every part of a message that comes out of a data file: `text`, or a note in its place.
std::string FromData(std::string text);

}  // namespace regatta
