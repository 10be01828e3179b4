#include "common/rpc/metrics.h"

#include <prometheus/text_serializer.h>

#include <algorithm>

namespace regatta {

void Metrics::AddValue(std::string_view name, std::string_view help, double value, Labels labels) {
  using prometheus::MetricType;
  auto family = std::ranges::find(families_, name, &prometheus::MetricFamily::name);
  if (family == families_.end()) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    family = families_.insert(family, {std::string(name), std::string(help), type, {}});
  }
  prometheus::ClientMetric& metric = family->metric.emplace_back();
  metric.counter.value = metric.gauge.value = value;
  for (const auto& [key, text] : labels)
    metric.label.push_back({std::string(key), std::string(text)});
}

std::string Metrics::Render() const { return prometheus::TextSerializer().Serialize(families_); }

}  // namespace regatta
