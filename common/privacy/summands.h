// A site's counts, losses and statistics, as named lists of numbers that mean the same once they
// are added up over the sites. That is what lets them travel under masks.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "regatta/v1/hub.pb.h"

namespace regatta {

using Summands = std::map<std::string, std::vector<long double>>;
// The length of each list. Names and lengths travel in the clear.
using SummandShape = std::map<std::string, uint32_t>;

// The limit on the numbers of all the lists together.
inline constexpr size_t kMaxSummands = 1 << 19;

// The names of two lists in an update. The first has the update's weight with and without
// TaskResult's `weight_per_sample`. The second has the share of the sum that the site has given to
// the update.
inline constexpr const char* kWeightsSummand = "weights";
inline constexpr const char* kShareSummand = "share";

// Such as "round 3". A site helps to open the sum of one name for only one set of sites.
std::string NameOfSum(const v1::Task& task);

SummandShape ShapeOf(const Summands& summands);
// Each list of `shape` as wide numbers, followed by one more: 1 if the list is not finite, and
// otherwise 0.
std::string PackSummands(const Summands& summands, const SummandShape& shape);
size_t PackedBytes(const SummandShape& shape);
// A list that was not finite at some site becomes NaN.
Summands UnpackSummands(std::string_view packed, const SummandShape& shape);

// These two turn the result of a Train or an Evaluate task into summands, and the sum over the
// sites back into a result.
Summands SummandsOfResult(const v1::TaskResult& result);
v1::TaskResult ResultOfSummands(const Summands& total);
// Whether that list of a result may hold counts or sums of labels, which no training changes.
bool TellsOfLabels(std::string_view name);

// The statistics of a site's `own` data, for the columns and the classes that `agreed` lists.
Summands SummandsOfData(const v1::DataSummary& own, const v1::DataSummary& agreed);
// Puts the statistics that were summed over the sites into `agreed`. With `keep_table`, the
// columns' statistics are an earlier job's, and stay.
void ApplySummands(const Summands& total, bool keep_table, v1::DataSummary& agreed);

}  // namespace regatta
