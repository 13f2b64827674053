// The gate: the wait for a layer's experts, as a node of MLX's graph.
//
// It runs on a CPU stream. Where that is not the model's stream, as on Metal, MLX joins the two
// with its own events, so nothing here knows of a GPU.
#pragma once

#include "mlx/ops.h"
#include "pager/core.h"
#include "primitive.h"

namespace mep {

using SharedCore = std::shared_ptr<pager::Core>;

template <class Item>
std::span<Item> items_of(const Tensor& tensor, std::size_t count) {
  return {reinterpret_cast<Item*>(tensor.data), count};
}

// All that a gate needs as one array, since each array that changes streams costs an event.
inline mx::array packed(const std::vector<mx::array>& parts, const std::vector<mx::array>& after) {
  std::vector<mx::array> flat;
  flat.reserve(parts.size());
  for (const auto& part : parts) flat.push_back(mx::astype(mx::flatten(part), mx::uint32));
  const auto joined = flat.size() > 1 ? mx::concatenate(flat) : mx::contiguous(flat.front());
  return after.empty() ? joined : mx::depends({joined}, after).front();
}

// The slots of the experts `ids`: see `Core::gate`. It runs only once `after` has been computed.
// That must hold the output of the layer before, whose slots this gate may refill.
inline mx::array gate(const SharedCore& core, mx::Stream stream, int layer,
                      pager::ScoreUpdate update, const mx::array& ids, const Maybe& guess,
                      pager::Named named, const std::vector<mx::array>& after) {
  const auto input = guess ? packed({ids, *guess}, after) : packed({ids}, after);
  auto work = [core, epoch = core->epoch(), layer, update = std::move(update), uses = ids.size(),
               size = input.size(), named = std::move(named)](const Tensors& all) {
    const auto given = items_of<const std::uint32_t>(all[0], size);
    core->gate(epoch, layer, update, given.first(uses), named ? *named : given.subspan(uses),
               items_of<std::uint32_t>(all[1], uses));
  };
  return launch("Gate", {input}, {{ids.shape(), mx::uint32}}, std::move(work), stream).at(0);
}

// For each of `blobs`, the bytes of its rows `ids`, which are `sizes` long.
inline std::vector<mx::array> rows(const SharedCore& core, mx::Stream stream, const mx::array& ids,
                                   const pager::Numbers& blobs, const std::vector<int>& sizes) {
  std::vector<Output> outputs;
  outputs.reserve(sizes.size());
  for (const int size : sizes) outputs.push_back({{static_cast<int>(ids.size()), size}, mx::uint8});
  auto work = [core, epoch = core->epoch(), blobs, sizes, count = ids.size()](const Tensors& all) {
    pager::Views out;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      out.push_back(items_of<std::uint8_t>(all[i + 1], count * sizes[i]));
    }
    core->rows(epoch, blobs, items_of<const std::uint32_t>(all[0], count), out);
  };
  return launch("Rows", {packed({ids}, {})}, outputs, std::move(work), stream);
}

}  // namespace mep
