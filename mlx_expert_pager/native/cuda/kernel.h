// The gate as a CUDA kernel. It posts the router's ids, copies experts into their slots for as long
// as the core asks it to, and leaves with the slots' numbers.
//
// MLX compiles this at run time, after channel.h: see backends/cuda_gate.py.

namespace mep::cuda {

constexpr Word kPatience = 2'000'000'000;  // Nanoseconds. The core gives up a little sooner.

enum class Step : unsigned char { kCopy, kLeave, kGiveUp };

#ifdef __CUDACC__  // The tests' stand-in for a device has its own.
__device__ inline Word nanoseconds() {
  Word now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#endif

// Copies come before leaving, because a reader waits for each.
__device__ inline Step next_step(volatile Channel& channel, Word turn, Word copied, Word deadline) {
  for (;; __nanosleep(200)) {
    const Word gave_up = channel.gave_up, posted = channel.posted, answered = channel.answered;
    if (gave_up != 0 || nanoseconds() > deadline) return Step::kGiveUp;
    if (copied < posted) return Step::kCopy;
    if (answered == turn) return Step::kLeave;
  }
}

// A load crosses the bus, so each thread has several under way before it stores any. `__ldcv`
// passes the cache by, which may hold what the buffer had for an earlier expert.
template <class Item>
__device__ void copy_stripe(const Copy& copy, Word size) {
  constexpr unsigned kAtOnce = 4;
  const Word stride = sizeof(Item) * gridDim.x * blockDim.x;
  Word tensor = 0, start = 0;  // The one that is being written, and its place in the source.
  Word at = sizeof(Item) * ((blockIdx.x * blockDim.x) + threadIdx.x);
  while (at < size) {
    Item items[kAtOnce] = {};
    for (unsigned i = 0; i < kAtOnce; ++i) {
      const Word from = at + (i * stride);
      if (from < size) items[i] = __ldcv(reinterpret_cast<const Item*>(copy.source + from));
    }
    for (unsigned i = 0; i < kAtOnce; ++i, at += stride) {
      if (at >= size) continue;
      while (at >= start + copy.sizes[tensor]) start += copy.sizes[tensor++];
      *reinterpret_cast<Item*>(copy.targets[tensor] + at - start) = items[i];
    }
  }
}

// Every thread of the block calls it.
__device__ inline void copy_expert(const volatile Copy& posted) {
  __shared__ Word words[sizeof(Copy) / sizeof(Word)];
  for (unsigned i = threadIdx.x; i < sizeof(Copy) / sizeof(Word); i += blockDim.x) {
    words[i] = reinterpret_cast<const volatile Word*>(&posted)[i];
  }
  __syncthreads();
  const auto& copy = *reinterpret_cast<const Copy*>(words);
  Word size = 0, alignment = copy.source;
  for (Word i = 0; i < copy.tensors; ++i) {
    size += copy.sizes[i];
    alignment |= copy.targets[i] | copy.sizes[i];
  }
  if (alignment % sizeof(uint4) == 0) {
    copy_stripe<uint4>(copy, size);
  } else {
    copy_stripe<unsigned char>(copy, size);
  }
  __syncthreads();
}

// Posts the best of so many experts, best first. MLX would take three more kernels for it, and
// launching kernels is what limits decoding.
template <class Score>
__device__ void post_best(const Score* scores, Word experts, volatile unsigned* best, Word count) {
  for (Word expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    const auto own = static_cast<float>(scores[expert]);
    Word rank = 0;
    for (Word other = 0; other < experts; ++other) {
      const auto score = static_cast<float>(scores[other]);
      rank += score > own || (score == own && other < expert) ? 1 : 0;
    }
    if (rank < count) best[rank] = static_cast<unsigned>(expert);
  }
}

// `given` has the channel's address, this gate's turn, how many `ids` and guesses it posts, and how
// many scores `guess` has if it has no ids. A gate that gives up names slot 0, so that the graph
// can run to its end.
template <class Id, class Guess>
__device__ void gate(const Word* given, const Id* ids, const Guess* guess, unsigned* slots) {
  volatile Channel& channel = *reinterpret_cast<Channel*>(given[0]);
  const Word turn = given[1], uses = given[2], guesses = given[3], scores = given[4];
  const Word deadline = nanoseconds() + kPatience;
  const bool leads = threadIdx.x == 0, speaks = blockIdx.x == 0;
  __shared__ Step step;
  __shared__ Word copied;

  if (speaks) {
    for (Word i = threadIdx.x; i < uses; i += blockDim.x) {
      channel.ids[i] = static_cast<unsigned>(ids[i]);
    }
    for (Word i = threadIdx.x; scores == 0 && i < guesses; i += blockDim.x) {
      channel.ids[uses + i] = static_cast<unsigned>(static_cast<float>(guess[i]));
    }
    post_best(guess, scores, &channel.ids[uses], guesses);
    __syncthreads();
  }
  if (leads) {
    __threadfence_system();
    if (speaks && channel.gave_up == 0) channel.asked = turn;
    copied = channel.copied[blockIdx.x];
  }
  for (;;) {
    if (leads) {
      step = next_step(channel, turn, copied, deadline);
      __threadfence_system();
    }
    __syncthreads();
    if (step != Step::kCopy) break;
    copy_expert(channel.copies[copied % kMaxCopies]);
    if (leads) {
      __threadfence_system();
      channel.copied[blockIdx.x] = ++copied;
    }
  }
  if (leads && step == Step::kGiveUp) channel.gave_up = 1;
  for (Word i = threadIdx.x; speaks && i < uses; i += blockDim.x) {
    slots[i] = step == Step::kLeave ? channel.slots[i] : 0;
  }
}

}  // namespace mep::cuda
