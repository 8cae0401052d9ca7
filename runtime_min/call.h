// What an operator's function works with.
//
// An operator is one function, `void plan_x(const op::XT& attributes, Call& call)`, called once per input shape. It
// checks its inputs, declares its outputs and leaves a step, which is all that later runs execute:
//
//   const Operand x = call.input(0, DType::F32);
//   const Operand y = call.output(0, DType::F32, x.shape);
//   call.step([=] { negate(x.data<float>(), y.data<float>(), x.size()); });
//
// It asks for inputs in the form that it handles, and the planner inserts any conversion. So an operator that knows
// nothing of layouts or quantization is right in every graph. Graphs come from files: check every shape and index.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

struct Buffer;
class Planner;

// A tensor whose form is settled. Its memory is valid only inside a step, with kTensorSlack readable bytes after it.
struct Operand {
  DType dtype = DType::F32;
  Shape shape;
  Layout layout = Layout::Plain;
  const Quantization* quantization = nullptr;  // set when the elements are U8 codes
  Buffer* buffer = nullptr;

  explicit operator bool() const { return buffer != nullptr; }
  size_t rank() const { return shape.size(); }
  int64_t size() const { return element_count(shape); }
  // The dimensions in memory order, and where a logical axis is among them.
  Shape memory_shape() const;
  size_t memory_axis(size_t axis) const;

  void* address() const;
  template <class T>
  T* data() const {
    return static_cast<T*>(address());
  }
};

// Which channel of which tensor. Operators that only move channels trade lists of these, and copy nothing.
struct ChannelSource {
  std::shared_ptr<const Operand> operand;  // ChannelsLast
  int64_t channel = 0;
};

class Call {
 public:
  Call(Planner& planner, const Node& node) : planner_(planner), node_(node) {}

  const Node& node() const { return node_; }
  const Graph& graph() const;

  // Inputs. Asking for an absent one fails.
  size_t input_count() const { return node_.inputs.size(); }
  bool has_input(size_t index) const { return node_.input(index) != kNoValue; }
  const Value& declared(size_t index) const;
  // These three cost nothing. `dtype` is that of the real values.
  Shape shape(size_t index) const;
  DType dtype(size_t index) const;
  Layout layout(size_t index) const;
  // Real values, of any type or of the one required.
  Operand input(size_t index, Layout layout = Layout::Plain);
  Operand input(size_t index, DType required, Layout layout = Layout::Plain);
  // Codes if the value has a quantization, and real values otherwise.
  Operand stored_input(size_t index, Layout layout);
  // The elements, now: for inputs that decide a shape. If they depend on the model's inputs, this node and those after
  // it are planned anew on each run, so ask before anything else and only when needed.
  Tensor value(size_t index);
  std::vector<int64_t> ints(size_t index) { return value(index).to_ints(); }

  // Outputs. One that the node lacks may still be declared and written.
  bool has_output(size_t index) const { return index < node_.outputs.size() && node_.outputs[index] != kNoValue; }
  // Real values. If the graph stores the output as codes, the planner rounds it afterwards.
  Operand output(size_t index, DType dtype, Shape shape, Layout layout = Layout::Plain);
  // Codes if the value has a quantization, and F32 otherwise.
  Operand stored_output(size_t index, Shape shape, Layout layout);
  const Quantization* output_quantization(size_t index) const;
  // The output is `operand`, perhaps with another shape or layout over the same memory. No step is needed.
  void alias(size_t index, const Operand& operand);
  // The output was computed here and now, from `shape` and `value`.
  void result(size_t index, const Tensor& tensor);

  // Channels of a ChannelsLast input, and an output made of such channels.
  std::vector<ChannelSource> input_channels(size_t index);
  void output_channels(size_t index, Shape shape, std::vector<ChannelSource> channels);

  // Memory that lasts for this node's steps.
  Operand scratch(DType dtype, Shape shape, Layout layout = Layout::Plain);
  // A copy of an operand in another layout, or its real values, made by a step of its own.
  Operand in_layout(const Operand& operand, Layout layout);
  Operand real(const Operand& operand);

  void step(std::function<void()> work);
  void count_multiply_adds(int64_t count);

  // True when only types are wanted. Return once the outputs are declared, if going on would read weights.
  bool types_only() const;

  // Whatever `make` builds from the node's constant inputs, such as packed weights: built once, and shared by all
  // plans that ask for the same `variant`. If one of `inputs` is not a constant it is built afresh.
  template <class Prepared>
  std::shared_ptr<const Prepared> prepare(const std::vector<size_t>& inputs, const std::function<Prepared()>& make,
                                          int variant = 0) {
    return std::static_pointer_cast<const Prepared>(
        prepare_erased(inputs, variant, [&] { return std::make_shared<const Prepared>(make()); }));
  }

  // Plans one of the node's blocks in place, making its outputs the node's.
  void inline_block(const Block& block);

 private:
  std::shared_ptr<const void> prepare_erased(const std::vector<size_t>& inputs, int variant,
                                             const std::function<std::shared_ptr<const void>()>& make);
  ValueId input_id(size_t index) const;

  Planner& planner_;
  const Node& node_;
};

}  // namespace bitfold
