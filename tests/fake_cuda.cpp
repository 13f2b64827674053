// One block of a CUDA device, and the few calls of the driver that mep makes: see fake_cuda.py.
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#define __device__
#define __shared__ static

namespace {

struct Index {
  unsigned x;
};
struct alignas(16) uint4 {
  unsigned parts[4];
};
thread_local Index threadIdx;
Index blockIdx, blockDim, gridDim;
pthread_barrier_t barrier;
thread_local std::function<void()> unfinished;

void __syncthreads() { pthread_barrier_wait(&barrier); }
void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
void __nanosleep(unsigned) { sched_yield(); }
template <class Item>
Item __ldcv(const Item* item) {
  return *item;
}
unsigned long long nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

#include "header.h"

extern "C" {

std::atomic<int> spinning, uploads;

void place(unsigned block, unsigned blocks, unsigned threads) {
  blockIdx = {block}, gridDim = {blocks}, blockDim = {threads};
  pthread_barrier_init(&barrier, nullptr, threads);
}

void run(unsigned thread, const unsigned long* given, const unsigned* ids, const float* guess,
         const void* /*after*/, unsigned* slots) {
  threadIdx = {thread};
#include "source.h"
}

// The worst that the real driver may do.
int cuMemcpyHtoDAsync_v2(void* target, const void* source, std::size_t size, void*) {
  while (spinning > 0) sched_yield();
  ++uploads;
  std::memcpy(target, source, size);
  return 0;
}

// It is on the null stream, and doesn't wait.
int cuMemcpyDtoD_v2(void* target, const void* source, std::size_t size) {
  unfinished = [=] { std::memcpy(target, source, size); };
  return 0;
}

int cuStreamSynchronize(void* stream) {
  if (stream == nullptr && unfinished) std::exchange(unfinished, nullptr)();
  return 0;
}

// As the real one fails while any thread's MLX is capturing a graph.
int cuCtxSynchronize() { return 900; }

// The real one doesn't clear it either.
int cuMemHostAlloc(void** memory, std::size_t size, int) {
  std::memset(*memory = std::malloc(size), 0xA5, size);
  return 0;
}

int cuMemFreeHost(void* memory) {
  std::free(memory);
  return 0;
}

int cuInit() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuStreamCreate() { return 0; }
int cuStreamDestroy_v2() { return 0; }
}
