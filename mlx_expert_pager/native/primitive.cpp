#include "primitive.h"

#include <stdexcept>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace mep {
namespace {

std::optional<Type> type_of(mx::Dtype dtype) {
  if (dtype == mx::float32) return Type::f32;
  if (dtype == mx::float16) return Type::f16;
  if (dtype == mx::bfloat16) return Type::bf16;
  if (dtype == mx::uint32 || dtype == mx::int32) return Type::u32;
  if (dtype == mx::uint8) return Type::e8m0;
  if (dtype == mx::bool_) return Type::boolean;
  return std::nullopt;
}

// A scalar is seen as a row of one.
Tensor view(mx::array array) {
  Tensor tensor{
      array.data<std::uint8_t>(), type_of(array.dtype()).value_or(Type::f32), 1, {1}, {1}};
  for (int axis = 0; axis < static_cast<int>(array.ndim()); ++axis) {
    tensor.axes = axis + 1;
    tensor.shape[axis] = array.shape(axis);
    tensor.strides[axis] = array.strides(axis);
  }
  return tensor;
}

class Kernel : public mx::Primitive {
 public:
  Kernel(mx::Stream stream, const char* name, std::vector<bool> present, std::vector<int> donors,
         std::function<void(const Tensors&)> kernel)
      : Primitive(stream),
        name_(name),
        present_(std::move(present)),
        donors_(std::move(donors)),
        kernel_(std::move(kernel)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const int donor = donors_[i];
      if (donor >= 0 && inputs[donor].is_donatable() && inputs[donor].flags().row_contiguous) {
        outputs[i].copy_shared_buffer(inputs[donor]);
      } else {
        outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      }
    }
    Tensors tensors;
    tensors.reserve(present_.size() + outputs.size());
    auto input = inputs.begin();
    for (const bool present : present_) tensors.push_back(present ? view(*input++) : Tensor{});
    for (const auto& output : outputs) tensors.push_back(view(output));
    // MLX keeps the inputs' memory alive until the task has run.
    mx::cpu::get_command_encoder(stream()).dispatch(
        [kernel = kernel_, tensors = std::move(tensors)] { kernel(tensors); });
  }

  void eval_gpu(const std::vector<mx::array>& /*inputs*/,
                std::vector<mx::array>& /*outputs*/) override {
    throw std::logic_error("This kernel runs on the CPU only.");
  }

  [[nodiscard]] const char* name() const override { return name_; }

 private:
  const char* name_;
  std::vector<bool> present_;
  std::vector<int> donors_;
  std::function<void(const Tensors&)> kernel_;
};

}  // namespace

std::vector<mx::array> launch(const char* name, const std::vector<Maybe>& inputs,
                              const std::vector<Output>& outputs,
                              std::function<void(const Tensors&)> kernel,
                              std::optional<mx::Stream> stream) {
  std::vector<mx::array> arrays;
  std::vector<bool> present;
  for (const auto& input : inputs) {
    present.push_back(input.has_value());
    if (!input) continue;
    // A tracer belongs to a gradient, which our kernels lack, or to a compiled function, whose
    // graph is kept and shared with models that asked for MLX's kernels.
    if (input->is_tracer() || input->size() == 0 || input->ndim() > Tensor::kMaxAxes ||
        !type_of(input->dtype())) {
      return {};
    }
    arrays.push_back(*input);
  }
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  std::vector<int> donors;
  for (const auto& output : outputs) {
    if (output.shape.size() > Tensor::kMaxAxes) return {};
    shapes.push_back(output.shape);
    dtypes.push_back(output.dtype);
    donors.push_back(output.donor);
  }
  auto primitive =
      std::make_shared<Kernel>(stream ? *stream : mx::default_stream(mx::Device::cpu), name,
                               std::move(present), std::move(donors), std::move(kernel));
  return mx::array::make_arrays(std::move(shapes), dtypes, primitive, arrays);
}

}  // namespace mep
