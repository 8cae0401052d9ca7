// Products of two tensors that both vary, and the attention built from them.
#include <algorithm>
#include <utility>

#include "runtime_min/kernels/elementwise.h"
#include "runtime_min/kernels/matmul.h"
#include "runtime_min/kernels/normalize.h"
#include "runtime_min/kernels/rows.h"
#include "runtime_min/ops/copy.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/ops/walk.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

// The matrices in the last two axes of a Plain operand, numbered along leading axes that it broadcasts to.
class MatrixStack {
 public:
  MatrixStack(Operand operand, const Shape& batch) : operand_(std::move(operand)), batch_(batch) {
    Shape shape = batch;
    shape.insert(shape.end(), operand_.shape.end() - 2, operand_.shape.end());
    strides_ = broadcast_strides(operand_, shape);
  }

  MatrixView operator[](int64_t index) const {
    int64_t offset = 0;
    for (size_t axis = batch_.size(); axis-- > 0; index /= batch_[axis])
      offset += index % batch_[axis] * strides_[axis];
    return MatrixView::row_major(operand_.data<float>() + offset, operand_.shape.end()[-2], operand_.shape.back());
  }

 private:
  Operand operand_;
  Shape batch_;
  Shape strides_;
};

Shape leading_axes(const Operand& operand) { return {operand.shape.begin(), operand.shape.end() - 2}; }

// c = scale * a * b, with contiguous rows in c. A few rows of `a` do not repay the packing of `b`.
void multiply_matrices(const MatrixView& a, const MatrixView& b, float scale, float* c) {
  constexpr int64_t kFewRows = 3;
  const bool row_by_row = a.rows <= kFewRows && a.column_stride == 1;
  if (a.columns == 0) {
    std::fill_n(c, a.rows * b.columns, 0.0F);
  } else if (row_by_row && b.row_stride == 1 && b.column_stride == b.rows) {
    for (int64_t row = 0; row < a.rows; ++row) {
      dot_rows(b.data, b.columns, b.rows, a.data + row * a.row_stride, scale, c + row * b.columns);
    }
  } else if (row_by_row && b.column_stride == 1 && scale == 1) {
    for (int64_t row = 0; row < a.rows; ++row) {
      sum_weighted_rows(b.data, b.rows, b.row_stride, b.columns, a.data + row * a.row_stride, nullptr,
                        c + row * b.columns);
    }
  } else {
    matmul(a, b, c, b.columns, {.scale = scale});
  }
}

// A vector operand is a matrix of one row on the left, and of one column on the right.
Operand matrix_input(Call& call, size_t index, bool transposed) {
  Operand operand = call.input(index, DType::F32);
  require(operand.rank() > 0, "input {} is a scalar; a product needs a vector or matrices", index);
  if (operand.rank() == 1)
    operand.shape.insert((index == 0) != transposed ? operand.shape.begin() : operand.shape.end(), 1);
  return operand;
}

void plan_mat_mul(const op::MatMulT& attributes, Call& call) {
  const Operand a = matrix_input(call, 0, attributes.transpose_a);
  const Operand b = matrix_input(call, 1, attributes.transpose_b);
  const int64_t rows = a.shape.end()[attributes.transpose_a ? -1 : -2];
  const int64_t depth = a.shape.end()[attributes.transpose_a ? -2 : -1];
  const int64_t columns = b.shape.end()[attributes.transpose_b ? -2 : -1];
  if (depth != b.shape.end()[attributes.transpose_b ? -1 : -2]) {
    fail("shapes {} and {} cannot be multiplied", to_string(call.shape(0)), to_string(call.shape(1)));
  }
  const Shape batch = broadcast(leading_axes(a), leading_axes(b));
  Shape shape = batch;
  if (call.shape(0).size() > 1) shape.push_back(rows);
  if (call.shape(1).size() > 1) shape.push_back(columns);
  const Operand y = call.output(0, DType::F32, shape);
  if (y.size() == 0) return;
  call.count_multiply_adds(y.size() * depth);
  call.step([=, left = MatrixStack(a, batch), right = MatrixStack(b, batch), count = element_count(batch)] {
    parallel_ranges(count, rows * columns * ceil_div(depth, 8), [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        multiply_matrices(attributes.transpose_a ? left[i].transposed() : left[i],
                          attributes.transpose_b ? right[i].transposed() : right[i], 1,
                          y.data<float>() + i * rows * columns);
      }
    });
  });
}

// One head's queries, a block at a time, so that their scores stay in the cache.
class AttentionHead {
 public:
  static constexpr int64_t kQueryBlock = 192;

  AttentionHead(int64_t queries, int64_t keys, float scale)
      : scores_(DType::F32, {std::min(queries, kQueryBlock), keys}), scale_(scale) {}

  void run(const MatrixView& q, const MatrixView& k, const MatrixView& v, const MatrixView& mask, float* y) const {
    auto* weights = scores_.data<float>();
    for (int64_t first = 0; first < q.rows; first += kQueryBlock) {
      const int64_t rows = std::min(kQueryBlock, q.rows - first);
      multiply_matrices(MatrixView::row_major(q.data + first * q.columns, rows, q.columns), k.transposed(), scale_,
                        weights);
      const int64_t mask_stride = mask.rows == 1 ? 0 : mask.row_stride;
      const Elements added{const_cast<float*>(mask.data) + first * mask_stride, mask_stride, mask.columns == 1};
      std::array<float, kQueryBlock> shares;
      weigh_scores(weights, added, rows, k.rows, shares.data());
      // The results are fewer than the weights, so they take the softmax's division.
      const Elements result = Elements::floats(y + first * v.columns, v.columns);
      multiply_matrices(MatrixView::row_major(weights, rows, k.rows), v, 1, y + first * v.columns);
      apply_formula({Formula::kMultiply}, {result, Elements{shares.data(), 1, true}}, result, rows, v.columns);
    }
  }

 private:
  Tensor scores_;
  float scale_;
};

// Makes room for the query heads that share each key head: [..., heads, r, c] becomes [..., groups, heads / groups, r,
// c].
Operand grouped_heads(Operand operand, int64_t groups) {
  if (operand.rank() < 3) operand.shape.insert(operand.shape.begin(), 3 - operand.rank(), 1);
  if (groups == 1) return operand;
  const int64_t heads = operand.shape.end()[-3];
  operand.shape.end()[-3] = heads == 1 ? 1 : groups;
  operand.shape.insert(operand.shape.end() - 2, heads == 1 ? 1 : heads / groups);
  return operand;
}

// The shape of the scores, once the operands are known to fit each other. `groups` is 1 if their heads broadcast.
Shape score_shape(const Operand& q, const Operand& k, const Operand& v, int64_t& groups) {
  const auto refuse = [&] {
    fail("queries {}, keys {} and values {} do not fit each other", to_string(q.shape), to_string(k.shape),
         to_string(v.shape));
  };
  if (std::min({q.rank(), k.rank(), v.rank()}) < 2 || q.shape.back() != k.shape.back() ||
      k.shape.end()[-2] != v.shape.end()[-2])
    refuse();
  Shape shared = broadcast(leading_axes(k), leading_axes(v));
  groups = 1;
  if (!shared.empty() && q.rank() > 2 && shared.back() > 1 && q.shape.end()[-3] > shared.back()) {
    groups = std::exchange(shared.back(), 1);
    if (q.shape.end()[-3] % groups != 0) refuse();
  }
  Shape shape = broadcast(leading_axes(q), shared);
  shape.insert(shape.end(), {q.shape.end()[-2], k.shape.end()[-2]});
  return shape;
}

void plan_attention(const op::AttentionT& attributes, Call& call) {
  const Operand q = call.input(0, DType::F32);
  const Operand k = call.input(1, DType::F32);
  const Operand v = call.input(2, DType::F32);
  const Operand mask = call.has_input(3) ? call.input(3, DType::F32) : Operand{};
  int64_t groups = 1;
  const Shape scores = score_shape(q, k, v, groups);
  Shape shape = broadcast(scores, mask.shape);
  if (!std::equal(scores.end() - 2, scores.end(), shape.end() - 2)) {
    fail("a mask of shape {} does not fit scores of shape {}", to_string(mask.shape), to_string(scores));
  }
  const int64_t queries = shape.end()[-2];
  const int64_t keys = std::exchange(shape.back(), v.shape.back());
  const Operand y = call.output(0, DType::F32, shape);
  if (y.size() == 0) return;

  const Shape batch = leading_axes(grouped_heads(y, groups));
  const auto stack = [&](const Operand& operand) { return MatrixStack(grouped_heads(operand, groups), batch); };
  const int64_t heads = element_count(batch);
  const int64_t head_cost = element_count(Shape{queries, keys}) * (q.shape.back() + v.shape.back());
  call.count_multiply_adds(heads * head_cost);
  call.step([=, qs = stack(q), ks = stack(k), vs = stack(v), masks = stack(mask), head_size = y.size() / heads] {
    parallel_ranges(heads, head_cost / 4, [&](int64_t first, int64_t last) {
      const AttentionHead head(queries, keys, attributes.scale);
      for (int64_t i = first; i < last; ++i) {
        head.run(qs[i], ks[i], vs[i], mask ? masks[i] : MatrixView{}, y.data<float>() + i * head_size);
      }
    });
  });
}

// An input with whole rows of `columns` elements, however its other axes broadcast.
Operand input_with_rows(Call& call, size_t index, int64_t columns) {
  return expanded(call, call.input(index, DType::F32), broadcast(call.shape(index), {columns}));
}

void plan_rotary(const op::RotaryT& /*attributes*/, Call& call) {
  const Operand x = call.input(0, DType::F32);
  if (x.rank() == 0 || x.shape.back() % 2 != 0)
    fail("the input has shape {}; its last axis must be even", to_string(x.shape));
  const int64_t columns = x.shape.back();
  const Operand cos = input_with_rows(call, 1, columns);
  const Operand sin = input_with_rows(call, 2, columns);
  const Operand y = call.output(0, DType::F32, broadcast(x.shape, broadcast(cos.shape, sin.shape)));
  if (y.size() == 0) return;
  Shape rows = y.shape;
  rows.back() = 1;
  const Walk walk(rows, Layout::Plain,
                  {broadcast_strides(x, y.shape), broadcast_strides(cos, y.shape), broadcast_strides(sin, y.shape),
                   logical_strides(y)});
  call.step([=] {
    const std::array data{x.data<float>(), cos.data<float>(), sin.data<float>(), y.data<float>()};
    walk.for_each_element([&](const Walk::Offsets& at) {
      rotate_halves(data[0] + at[0], data[1] + at[1], data[2] + at[2], columns / 2, data[3] + at[3]);
    });
  });
}

}  // namespace

void add_product_ops(Registry& registry) {
  registry.add(plan_mat_mul);
  registry.add(plan_attention);
  registry.add(plan_rotary);
}

}  // namespace bitfold
