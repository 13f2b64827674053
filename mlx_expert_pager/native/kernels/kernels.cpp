// Compiled once for each instruction set, into the namespace that simd.h calls MEP_ISA.
#include "kernels.h"

#include "attention.h"
#include "gated_delta.h"
#include "product.h"
#include "rowwise.h"

namespace mep::MEP_ISA {

const Kernels kKernels{product, attention, gated_delta, rope, rms_norm, swiglu, depthwise_conv};

}
