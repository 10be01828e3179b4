#pragma once

#include <prometheus/metric_family.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace regatta {

// One scrape of /metrics. It is built from the state of the moment, so the series of a deleted job
// or a departed worker end by themselves.
class Metrics {
 public:
  using Labels = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  // A name that ends in "_total" is a counter; any other is a gauge.
  template <typename Number>
  void Add(std::string_view name, std::string_view help, Number value, Labels labels = {}) {
    AddValue(name, help, static_cast<double>(value), labels);
  }

  // In Prometheus's text format.
  std::string Render() const;

 private:
  void AddValue(std::string_view name, std::string_view help, double value, Labels labels);

  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace regatta
