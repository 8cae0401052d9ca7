#include <algorithm>
#include <utility>

#include "runtime_min/kernels/activation.h"
#include "runtime_min/kernels/convert.h"
#include "runtime_min/kernels/rows.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

enum RecurrentInput : size_t { kGateInputs, kStateWeights, kInitialH, kInitialC, kSequenceLengths, kStateBias };

int64_t gate_count(op::Cell cell) { return cell == op::Cell::Lstm ? 4 : (cell == op::Cell::Gru ? 3 : 1); }

// The state of one sequence.
class RecurrentCell {
 public:
  // `weights` is [hidden, gates * hidden].
  RecurrentCell(const op::RecurrentT& attributes, const Tensor& weights)
      : attributes_(attributes),
        weights_(weights.data<float>()),
        hidden_(weights.shape()[0]),
        width_(weights.shape()[1]),
        memory_(Tensor::zeros(DType::F32, {5, width_})) {}

  float* h() const { return row(0); }
  float* c() const { return row(1); }
  // One for every gate, or for the candidate alone.
  void set_bias(const float* values, int64_t count) const { std::copy_n(values, count, bias() + width_ - count); }

  void advance(const float* input) const {
    switch (attributes_.cell) {
      case op::Cell::Lstm: return advance_lstm(input);
      case op::Cell::Gru: return advance_gru(input);
      default:
        sum_weighted_rows(weights_, hidden_, width_, width_, h(), input, sums());
        activate(op::ActivationKind::Tanh, sums(), hidden_, h());
    }
  }

 private:
  float* row(int64_t index) const { return memory_.data<float>() + index * width_; }
  float* sums() const { return row(2); }
  float* gates() const { return row(3); }
  float* bias() const { return row(4); }

  static void activate(op::ActivationKind kind, const float* x, int64_t count, float* y) {
    apply_activation({kind}, nullptr, x, y, count);
  }

  void advance_lstm(const float* input) const {
    const int64_t n = hidden_;
    float* gate = gates();
    float* cell = c();
    float* state = h();
    sum_weighted_rows(weights_, n, width_, width_, state, input, sums());
    activate(op::ActivationKind::Sigmoid, sums(), 3 * n, gate);
    activate(op::ActivationKind::Tanh, sums() + 3 * n, n, gate + 3 * n);
    for (int64_t i = 0; i < n; ++i) cell[i] = gate[2 * n + i] * cell[i] + gate[i] * gate[3 * n + i];
    activate(op::ActivationKind::Tanh, cell, n, state);
    for (int64_t i = 0; i < n; ++i) state[i] *= gate[n + i];
  }

  void advance_gru(const float* input) const {
    const int64_t n = hidden_;
    float* sum = sums();
    float* gate = gates();
    float* state = h();
    float* candidate = sum + 2 * n;
    float* reset = gate + n;
    sum_weighted_rows(weights_, n, width_, attributes_.linear_before_reset ? 3 * n : 2 * n, state, bias(), sum);
    for (int64_t i = 0; i < 2 * n; ++i) sum[i] += input[i];
    activate(op::ActivationKind::Sigmoid, sum, 2 * n, gate);
    if (attributes_.linear_before_reset) {
      for (int64_t i = 0; i < n; ++i) candidate[i] *= reset[i];
    } else {
      for (int64_t i = 0; i < n; ++i) reset[i] *= state[i];
      sum_weighted_rows(weights_ + 2 * n, n, width_, n, reset, bias() + 2 * n, candidate);
    }
    for (int64_t i = 0; i < n; ++i) candidate[i] += input[2 * n + i];
    activate(op::ActivationKind::Tanh, candidate, n, gate + 2 * n);
    for (int64_t i = 0; i < n; ++i) state[i] = (1 - gate[i]) * gate[2 * n + i] + gate[i] * state[i];
  }

  op::RecurrentT attributes_;
  const float* weights_;
  int64_t hidden_;
  int64_t width_;
  Tensor memory_;
};

struct Recurrence {
  op::RecurrentT attributes;
  std::shared_ptr<const Tensor> weights;
  Operand gates, initial_h, initial_c, lengths, bias;
  Operand every_h, last_h, last_c;

  void run_sequence(int64_t sequence) const {
    const int64_t steps = gates.shape[0];
    const int64_t batch = gates.shape[1];
    const int64_t hidden = last_h.shape[1];
    const int64_t length = lengths ? lengths.data<int64_t>()[sequence] : steps;
    require(length >= 0 && length <= steps, "a sequence has length {}; it must be from 0 to {}", length, steps);
    const RecurrentCell cell(attributes, *weights);
    if (initial_h) std::copy_n(initial_h.data<float>() + sequence * hidden, hidden, cell.h());
    if (initial_c) std::copy_n(initial_c.data<float>() + sequence * hidden, hidden, cell.c());
    if (bias) cell.set_bias(bias.data<float>(), bias.size());
    const auto output = [&](int64_t step) { return every_h.data<float>() + (step * batch + sequence) * hidden; };
    for (int64_t i = 0; i < length; ++i) {
      const int64_t step = attributes.reverse ? length - 1 - i : i;
      cell.advance(gates.data<float>() + (step * batch + sequence) * gates.shape[2]);
      std::copy_n(cell.h(), hidden, output(step));
    }
    for (int64_t step = length; step < steps; ++step) std::fill_n(output(step), hidden, 0.0F);
    std::copy_n(cell.h(), hidden, last_h.data<float>() + sequence * hidden);
    std::copy_n(cell.c(), hidden, last_c.data<float>() + sequence * hidden);
  }
};

Operand sized_input(Call& call, size_t index, int64_t size) {
  if (!call.has_input(index)) return {};
  Operand operand =
      index == kSequenceLengths ? converted(call, call.input(index), DType::I64) : call.input(index, DType::F32);
  require(operand.size() == size, "input {} has {} elements; it needs {}", index, operand.size(), size);
  return operand;
}

void plan_recurrent(const op::RecurrentT& attributes, Call& call) {
  require_known(attributes.cell);
  const Shape shape = call.shape(kGateInputs);
  const Shape weights = call.shape(kStateWeights);
  if (shape.size() != 3 || weights.size() != 2 || weights[0] != shape[2] ||
      weights[0] != gate_count(attributes.cell) * weights[1]) {
    fail("gates of shape {} and weights of shape {} do not fit a cell with {} gates", to_string(shape),
         to_string(weights), gate_count(attributes.cell));
  }
  const int64_t batch = shape[1];
  const int64_t width = weights[0];
  const int64_t hidden = weights[1];
  Recurrence recurrence{attributes};
  if (!call.types_only()) {
    recurrence.weights = call.prepare<Tensor>({kStateWeights}, [&] {
      Tensor transposed(DType::F32, {hidden, width});
      transpose_matrix(call.value(kStateWeights).cast(DType::F32).data<float>(), hidden, transposed.data<float>(),
                       width, width, hidden, sizeof(float));
      return transposed;
    });
  }
  recurrence.gates = call.input(kGateInputs, DType::F32);
  recurrence.initial_h = sized_input(call, kInitialH, batch * hidden);
  recurrence.initial_c = sized_input(call, kInitialC, batch * hidden);
  recurrence.lengths = sized_input(call, kSequenceLengths, batch);
  const bool candidate_bias = call.has_input(kStateBias) && element_count(call.shape(kStateBias)) == hidden;
  recurrence.bias = sized_input(call, kStateBias, candidate_bias ? hidden : width);
  recurrence.every_h = call.output(0, DType::F32, {shape[0], batch, hidden});
  recurrence.last_h = call.output(1, DType::F32, {batch, hidden});
  recurrence.last_c = call.output(2, DType::F32, {batch, hidden});
  if (hidden == 0) return;
  call.count_multiply_adds(element_count(shape) * hidden);
  call.step([recurrence = std::move(recurrence), batch] {
    parallel_for(batch, [&](int64_t sequence) { recurrence.run_sequence(sequence); });
  });
}

}  // namespace

void add_recurrent_ops(Registry& registry) { registry.add(plan_recurrent); }

}  // namespace bitfold
