// What planning leaves for one input shape: steps, and the buffers that they read and write.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "runtime_min/call.h"

namespace bitfold {

struct Buffer {
  enum class Kind : uint8_t {
    Arena,   // shares memory with buffers that are not live at the same time
    Input,   // the caller's tensor
    Output,  // allocated on each run, and handed to the caller
    Known,   // filled while planning
  };

  Kind kind = Kind::Arena;
  size_t bytes = 0;
  std::byte* data = nullptr;
  Tensor memory;  // keeps `data` alive, outside the arena

  // For the arena: live from one tick to another, both included. Each node is a tick.
  size_t first_tick = 0;
  size_t last_tick = 0;
  size_t offset = 0;

  void hold(Tensor tensor) {
    memory = std::move(tensor);
    data = memory.data<std::byte>();
  }
};

struct Step {
  size_t node = 0;  // index in the graph; the node count for work on the graph's outputs
  std::function<void()> work;
};

// What has been planned for a value. Conversions are made on first request, and shared by later readers.
struct Slot {
  DType dtype = DType::F32;
  Shape shape;
  Layout layout = Layout::Plain;
  bool planned = false;
  bool known = false;  // computable from constants and shapes alone

  std::vector<Operand> forms;           // the same value in several layouts, as codes or real
  std::optional<Operand> unrounded;     // real values that have yet to be rounded to the value's quantization
  std::vector<ChannelSource> channels;  // channels that have yet to be copied together
};

struct Plan {
  std::deque<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Slot> slots;
  std::vector<int64_t> multiply_adds;  // by node
  std::vector<Buffer*> inputs;
  std::vector<Operand> outputs;  // empty if there are deferred nodes
  // Nodes whose shapes depend on data, and all that follow from them. Each run plans these after the steps.
  std::vector<size_t> deferred;
  size_t arena_bytes = 0;
};

// Sets the offset of every arena buffer, and the arena's size.
void assign_arena(Plan& plan);

}  // namespace bitfold
