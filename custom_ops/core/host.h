// What the host runtime lends to a backend for one call.
#pragma once

#include <cstddef>

namespace oa {

// Uninitialised memory on the backend's device, aligned to 64 bytes, that lives until the call's work is done.
class Scratch {
 public:
  // Throws Error when memory runs out. Call it from the calling thread only.
  virtual void* Allocate(size_t bytes) = 0;

 protected:
  ~Scratch() = default;
};

// The pool's size and a worker's index cannot be asked for.
class ThreadPool {
 public:
  // Calls task(state, i) for each i < count, and returns when all are done. Tasks must not throw.
  virtual void ParallelFor(size_t count, void (*task)(void* state, size_t i), void* state) = 0;

 protected:
  ~ThreadPool() = default;
};

}  // namespace oa
