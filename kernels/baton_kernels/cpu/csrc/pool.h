// A pool of helper threads, which the calling thread works beside.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "tensor.h"

namespace baton {

// Each thread starts on its own run of consecutive tasks, so that it streams through memory, and
// then takes from the others' runs. The caller never waits for a helper that has not started.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int threads() const { return runs_.size(); }

  // Calls work(task, thread) for every task in [0, tasks). One caller at a time.
  template <class Work>
  void run(Index tasks, const Work& work) {
    if (tasks <= 1 || helpers_.empty()) {
      for (Index task = 0; task < tasks; ++task) work(task, 0);
      return;
    }
    work_ = &work;
    call_ = [](const void* erased, Index task, int thread) {
      (*static_cast<const Work*>(erased))(task, thread);
    };
    share(tasks);
  }

 private:
  struct alignas(64) Run {
    std::atomic<Index> next;
    Index end;
  };

  void share(Index tasks);
  void drain(int thread);
  void help(int thread);
  std::uint64_t await_job(std::uint64_t finished);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> helpers_;
  const void* work_ = nullptr;
  void (*call_)(const void*, Index, int) = nullptr;
  std::exception_ptr error_;

  alignas(64) std::atomic<std::uint64_t> job_{0};  // counts up; odd while helpers may join
  std::atomic<int> joined_{0}, sleeping_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace baton
