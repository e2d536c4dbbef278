#include "pool.h"

#include <chrono>
#include <utility>

namespace baton {
namespace {

// Longer than the Python between two ops, and far shorter than a step.
constexpr std::chrono::microseconds kSpinTime{150};

// Polls for a few microseconds, then offers the core to whoever else needs it.
template <class Condition>
bool poll(const Condition& condition) {
  for (int i = 0; i < 256; ++i) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      helpers_.emplace_back(&Pool::help, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::share(Index tasks) {
  for (int thread = 0; thread < threads(); ++thread) {
    runs_[thread].next.store(tasks * thread / threads(), std::memory_order_relaxed);
    runs_[thread].end = tasks * (thread + 1) / threads();
  }
  ++job_;
  if (sleeping_ > 0) {
    // A helper that has decided to sleep holds the mutex until it does.
    { std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }
  drain(0);
  ++job_;
  while (!poll([&] { return joined_ == 0; })) continue;
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Pool::drain(int thread) {
  try {
    for (int i = 0; i < threads(); ++i) {
      Run& run = runs_[(thread + i) % threads()];
      for (Index task; (task = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
        call_(work_, task, thread);
      }
    }
  } catch (...) {
    std::lock_guard lock(mutex_);
    error_ = std::current_exception();
  }
}

void Pool::help(int thread) {
  for (std::uint64_t job = await_job(0); !stopping_; job = await_job(job)) {
    // Join first and look again after: either the caller sees this helper, or it sees the job end.
    ++joined_;
    if (job % 2 == 1 && job_ == job) drain(thread);
    --joined_;
  }
}

std::uint64_t Pool::await_job(std::uint64_t finished) {
  std::uint64_t job = finished;
  const auto changed = [&] { return (job = job_) != finished || stopping_; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (poll(changed)) return job;
  }
  std::unique_lock lock(mutex_);
  ++sleeping_;
  wake_.wait(lock, changed);
  --sleeping_;
  return job;
}

}  // namespace baton
