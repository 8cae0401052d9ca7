// Walks a graph for one set of input shapes, calling each operator's function and converting between them.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "runtime_min/plan/plan.h"
#include "runtime_min/session.h"

namespace bitfold {

// What every plan of a session shares: packed weights by node, and loaded constants by value.
class PreparedCache {
 public:
  using Key = std::pair<const void*, int>;  // a node or a value, and a variant

  std::shared_ptr<const void> get(Key key, const std::function<std::shared_ptr<const void>()>& make);

 private:
  std::recursive_mutex mutex_;
  std::map<Key, std::shared_ptr<const void>> entries_;
};

struct InputForm {
  TensorType type;
  Layout layout = Layout::Plain;
  // A single Bool picks a branch, as a rule, so each of its values gets a plan of its own.
  std::optional<bool> flag;

  bool operator==(const InputForm&) const = default;
};

struct PlanOptions {
  Session::Forms forms = Session::Forms::Public;
  bool types_only = false;
  const Observer* const* observer = nullptr;  // where each run will put its observer
};

class Planner {
 public:
  Planner(const Graph& graph, PreparedCache& cache, PlanOptions options, Plan& plan)
      : graph_(graph), cache_(cache), options_(options), plan_(plan) {}

  void plan_graph(const std::vector<InputForm>& inputs);
  // Plans and runs the nodes that `earlier` deferred, once its steps have run.
  void finish_deferred(const Plan& earlier, const std::function<void(size_t node)>& after_each);

 private:
  friend class Call;
  // Thrown by Call::value to give up on a node until its inputs exist.
  struct NeedsData {};

  void add_input(ValueId id, const InputForm& form);
  bool try_node(const Node& node);
  void plan_node(const Node& node);
  void observe(ValueId id);
  void plan_outputs();

  // forms.cc: a value in whichever form a reader wants.
  Slot& slot(ValueId id);
  Operand form(ValueId id, Layout layout, bool codes);
  void materialize(ValueId id, Layout layout);
  Operand gather_channels(const Slot& source, const Quantization* quantization);
  Operand convert(const Operand& from, Layout layout, const Quantization* quantization);
  void define(ValueId id, const Operand& operand);
  void define_channels(ValueId id, Shape shape, std::vector<ChannelSource> channels);
  Tensor load_constant(ValueId id) const;

  Operand allocate(DType dtype, Shape shape, Layout layout, const Quantization* quantization = nullptr);
  Operand wrap(const Tensor& tensor);
  const Operand& touch(const Operand& operand) const;
  void add_step(std::function<void()> work);

  const Graph& graph_;
  PreparedCache& cache_;
  PlanOptions options_;
  Plan& plan_;
  size_t node_index_ = 0;
  size_t tick_ = 0;
  bool immediate_ = false;     // steps run as they are made, because all that they read is known
  bool all_is_known_ = false;  // true of every value, while deferred nodes are finished
};

// Fails if the value has per-channel scales that do not fit the shape.
void check_scale_count(const Value& value, const Shape& shape);

// A view of an operand that lives outside the arena.
Tensor as_tensor(const Operand& operand);

}  // namespace bitfold
