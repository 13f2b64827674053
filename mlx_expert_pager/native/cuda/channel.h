// The pinned host memory through which a gate's kernel and the core talk. Both the module and the
// kernel are compiled with this file, so it includes nothing.
#ifndef MEP_CUDA_CHANNEL_H
#define MEP_CUDA_CHANNEL_H

namespace mep::cuda {

using Word = unsigned long long;

// One block can't keep the bus busy, so each copies a stripe of every expert.
constexpr unsigned kBlocks = 16;
constexpr unsigned kMaxCopies = 64;  // A reader has one at most.
constexpr unsigned kMaxTensors = 30, kMaxIds = 4096;

// An expert's tensors, which lie one after another at `source`.
struct Copy {
  Word source, tensors;
  Word targets[kMaxTensors], sizes[kMaxTensors];
};

// Each field has one side that writes it. The counts start from zero with each run of gates.
struct Channel {
  // The host's.
  Word answered;  // The last turn whose slots are ready.
  Word posted;    // How many copies it has asked for.
  unsigned slots[kMaxIds];
  Copy copies[kMaxCopies];  // A ring.

  // The kernel's.
  Word asked;  // The last turn whose ids are here.
  Word gave_up;
  Word copied[kBlocks];
  unsigned ids[kMaxIds];  // The router's, and then the guess.
};

}  // namespace mep::cuda

#endif
