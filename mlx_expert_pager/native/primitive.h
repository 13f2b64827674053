// A kernel as a node of MLX's graph.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "mlx/array.h"

namespace mep {

namespace mx = mlx::core;

using Maybe = std::optional<mx::array>;
using Tensors = std::vector<Tensor>;

struct Output {
  mx::Shape shape;
  mx::Dtype dtype;
  int donor =
      -1;  // An input of its shape and type, whose memory it takes if nothing else holds it.
};

// Lazy outputs that `kernel` fills on a CPU stream, MLX's default one unless it is given, given a
// view of each input and then of each output. An input that is absent gets an empty view. There are
// no outputs if a kernel of ours can't take these inputs, and the caller then leaves the work to
// MLX.
std::vector<mx::array> launch(const char* name, const std::vector<Maybe>& inputs,
                              const std::vector<Output>& outputs,
                              std::function<void(const Tensors&)> kernel,
                              std::optional<mx::Stream> stream = std::nullopt);

}  // namespace mep
