#pragma once

#include <memory>
#include <stdexcept>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "engine/mesh/rendezvous.h"

namespace regatta {

inline void ThrowUnless(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

// A c10d store over a Rendezvous, with only the operations that Gloo and NCCL need.
class RendezvousStore final : public c10d::Store {
 public:
  explicit RendezvousStore(std::shared_ptr<Rendezvous> rendezvous)
      : rendezvous_(std::move(rendezvous)) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<RendezvousStore>(rendezvous_);
  }
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    ThrowUnless(rendezvous_->Set(key, {value.begin(), value.end()}));
  }
  std::vector<uint8_t> get(const std::string& key) override {
    const absl::StatusOr<std::string> value = rendezvous_->Get(key);
    ThrowUnless(value.status());
    return {value->begin(), value->end()};
  }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

  int64_t add(const std::string& /*key*/, int64_t /*value*/) override { Refuse(); }
  bool deleteKey(const std::string& /*key*/) override { Refuse(); }
  bool check(const std::vector<std::string>& /*keys*/) override { Refuse(); }
  int64_t getNumKeys() override { Refuse(); }

 private:
  [[noreturn]] static void Refuse() { throw std::logic_error("a rendezvous can only set and get"); }

  std::shared_ptr<Rendezvous> rendezvous_;
};

}  // namespace regatta
