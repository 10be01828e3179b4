// Simulated time, processes and connections.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "common/base/random.h"

namespace regatta::simulation {

using Action = std::function<void()>;

// What every simulated program has in common: it may be dead, or frozen with its mail piling up.
struct Process {
  bool up = false;
  // Rises with each start, so that nothing meant for one life reaches the next.
  uint64_t life = 0;
  bool frozen = false;
  std::vector<Action> backlog;
};

class EventLoop {
 public:
  explicit EventLoop(uint64_t seed) : random_(seed) {}

  absl::Time now() const { return now_; }
  Random& random() { return random_; }
  bool Chance(double probability) { return random_.Uniform() < probability; }
  absl::Duration Within(absl::Duration limit) { return limit * random_.Uniform(); }

  void After(absl::Duration delay, Action action) {
    events_.emplace(now_ + delay, std::move(action));
  }

  // Runs `action` in this life of the process, once it is not frozen.
  void After(absl::Duration delay, Process& process, Action action) {
    After(delay, [&process, life = process.life, action = std::move(action)] {
      if (!process.up || process.life != life) return;
      if (process.frozen) {
        process.backlog.push_back(action);
      } else {
        action();
      }
    });
  }

  void Every(absl::Duration period, Process& process, const Action& action) {
    After(period, process, [this, period, &process, action] {
      Every(period, process, action);
      action();
    });
  }

  void Freeze(Process& process, absl::Duration duration) {
    if (!process.up || std::exchange(process.frozen, true)) return;
    After(duration, [&process, life = process.life] {
      if (process.life != life) return;
      process.frozen = false;
      for (const Action& action : std::exchange(process.backlog, {})) {
        if (process.up) action();
      }
    });
  }

  // There is always a next event, since every live process has a timer.
  void Step() {
    const auto next = events_.extract(events_.begin());
    now_ = next.key();
    next.mapped()();
  }

 private:
  Random random_;
  absl::Time now_ = absl::UnixEpoch();
  // Events of one instant keep their order.
  std::multimap<absl::Time, Action> events_;
};

inline void Boot(Process& process) {
  process = {.up = true, .life = process.life + 1, .backlog = {}};
}

// A streaming call. Each direction keeps its order, and a cut one loses all that follows.
class Connection {
 public:
  Connection(EventLoop& loop, Process& client, Process& server)
      : loop_(loop), client_{&client, client.life}, server_{&server, server.life} {}

  void ToServer(Action action) { Send(server_, std::move(action)); }
  void ToClient(Action action) { Send(client_, std::move(action)); }
  bool open() const { return open_ && server_.Lives() && client_.Lives(); }

  // The server finds out `notice` later: at once for a killed client, slowly for a cut cable.
  void Close(absl::Duration notice) {
    if (open_ && on_close) Send(server_, on_close, notice);
    open_ = false;
  }

  Action on_close;

 private:
  struct End {
    Process* process;
    uint64_t life;
    absl::Time last_arrival = absl::InfinitePast();

    bool Lives() const { return process->up && process->life == life; }
  };

  void Send(End& end, Action action, absl::Duration extra = {}) {
    if (!open_ || !end.Lives()) return;
    end.last_arrival =
        std::max(end.last_arrival, loop_.now() + extra + loop_.Within(absl::Milliseconds(30)));
    loop_.After(end.last_arrival - loop_.now(), *end.process, std::move(action));
  }

  EventLoop& loop_;
  End client_;
  End server_;
  bool open_ = true;
};

}  // namespace regatta::simulation
