#include "runtime_min/ops/pool.h"

#include <algorithm>
#include <utility>

#include "runtime_min/kernels/fold.h"
#include "runtime_min/ops/coded.h"
#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"
#include "runtime_min/ops/window.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

struct PooledAxis {
  int64_t input = 1;
  int64_t dilation = 1;
  std::vector<PoolSpan> spans;  // one per output position
};

PooledAxis sliding_axis(const WindowAxis& window, bool count_padding) {
  PooledAxis axis{window.input, window.dilation};
  for (int64_t i = 0; i < window.output; ++i) {
    const int64_t start = i * window.stride - window.pad_before;
    const auto taps_before = [&](int64_t position) {
      return std::min(ceil_div(std::max<int64_t>(position - start, 0), window.dilation), window.kernel);
    };
    const int64_t skipped = taps_before(0);
    const int64_t count = taps_before(window.input) - skipped;
    const int64_t divisor = count_padding ? taps_before(window.input + window.pad_after) : count;
    axis.spans.push_back({count > 0 ? start + skipped * window.dilation : 0, count, std::max<int64_t>(divisor, 1)});
  }
  return axis;
}

PooledAxis adaptive_axis(int64_t input, int64_t output) {
  PooledAxis axis{input};
  for (int64_t i = 0; i < output; ++i) {
    const int64_t first = i * input / output;
    const int64_t count = ceil_div((i + 1) * input, output) - first;
    axis.spans.push_back({first, count, count});
  }
  return axis;
}

class Pooling {
 public:
  Pooling(op::PoolKind kind, const Operand& x, const Operand& y, std::vector<PooledAxis> axes)
      : x_(CodedOperand::reading(x)), y_(CodedOperand::writing(y)), axes_(std::move(axes)), rows_(x.shape[0]) {
    row_.average = kind == op::PoolKind::Average;
    row_.same_codes = x.quantization != nullptr && y.quantization != nullptr && *x.quantization == *y.quantization;
    row_.channels = x.shape[1];
    row_.width = axes_.back().input;
    row_.dilation = axes_.back().dilation;
    for (size_t axis = 0; axis + 1 < axes_.size(); ++axis) rows_ *= std::ssize(axes_[axis].spans);
    row_cost_ = ceil_div(x.size() + y.size(), rows_);
  }

  void run() const {
    parallel_ranges(rows_, row_cost_, [&](int64_t first, int64_t last) {
      const Tensor buffer(DType::F32, {row_.width, row_.channels});
      std::vector<int64_t> offsets;
      PoolRow row = row_;
      row.spans = axes_.back().spans;
      for (int64_t index = first; index < last; ++index) {
        const int64_t image = find_input_rows(index, offsets, row.rows_divisor);
        row.row_offsets = offsets;
        pool_row(row, x_.rows(image, 0), y_.rows(index * std::ssize(row.spans) * row.channels, row.channels),
                 buffer.data<void>());
      }
    });
  }

 private:
  // Lists the rows under one output row's windows, within their image. Returns where that image starts.
  int64_t find_input_rows(int64_t index, std::vector<int64_t>& offsets, float& divisor) const {
    offsets.assign(1, 0);
    divisor = 1;
    int64_t stride = row_.width * row_.channels;
    for (auto axis = axes_.rbegin() + 1; axis != axes_.rend(); stride *= axis->input, ++axis) {
      const PoolSpan& span = axis->spans[static_cast<size_t>(index % std::ssize(axis->spans))];
      index /= std::ssize(axis->spans);
      divisor *= static_cast<float>(span.divisor);
      const size_t inner = offsets.size();
      offsets.resize(inner * static_cast<size_t>(span.count));
      for (size_t i = offsets.size(); i-- > 0;) {
        offsets[i] = offsets[i % inner] + (span.first + static_cast<int64_t>(i / inner) * axis->dilation) * stride;
      }
    }
    return index * stride;
  }

  CodedOperand x_;
  CodedOperand y_;
  std::vector<PooledAxis> axes_;
  PoolRow row_;
  int64_t rows_;
  int64_t row_cost_ = 0;
};

// `describe_axis` is given each spatial axis, counted from 0, once the output is known to be of a sane size.
void pool_channels_last(Call& call, op::PoolKind kind, const Shape& shape,
                        const std::function<PooledAxis(size_t)>& describe_axis) {
  const Operand x = coded_input(call, 0, Layout::ChannelsLast);
  const Operand y = coded_output(call, 0, shape, Layout::ChannelsLast);
  if (call.types_only() || y.size() == 0) return;
  if (x.size() == 0) fail("the input, of shape {}, has nothing to pool", to_string(x.shape));
  std::vector<PooledAxis> axes;
  for (size_t axis = 0; axis + 2 < x.rank(); ++axis) axes.push_back(describe_axis(axis));
  call.step([pooling = Pooling(kind, x, y, std::move(axes))] { pooling.run(); });
}

void pool_planes(Call& call, op::PoolKind kind, const Shape& shape) {
  const Operand x = call.input(0, DType::F32);
  const Operand y = call.output(0, DType::F32, shape);
  const bool average = kind == op::PoolKind::Average;
  call.step([=, planes = y.size(), size = dim_product(x.shape, 2, x.rank())] {
    parallel_ranges(planes, size, [&](int64_t first, int64_t last) {
      fold_each_row(average ? Fold::kSum : Fold::kMax, x.data<float>() + first * size, last - first, size,
                    average ? 1 / static_cast<float>(size) : 1, y.data<float>() + first);
    });
  });
}

void pool_adaptively(Call& call, const op::PoolT& attributes, const Shape& input) {
  constexpr int64_t kLargestSize = 1 << 24;
  require(attributes.kernel.size() + 2 == input.size(), "{} output sizes are given for an input of rank {}",
          attributes.kernel.size(), input.size());
  Shape shape{input[0], input[1]};
  for (const int64_t size : attributes.kernel) {
    require(size >= 1 && size <= kLargestSize, "an output size is {}; 1 to {} is accepted", size, kLargestSize);
    shape.push_back(size);
  }
  pool_channels_last(call, attributes.kind, shape,
                     [&](size_t axis) { return adaptive_axis(input[axis + 2], shape[axis + 2]); });
}

void plan_pool(const op::PoolT& attributes, Call& call) {
  require_known(attributes.kind, attributes.extent);
  Shape shape = call.shape(0);
  if (shape.size() < 3)
    fail("the input has shape {}; it needs a batch, a channel and a spatial axis", to_string(shape));
  if (attributes.extent == op::PoolExtent::Adaptive) return pool_adaptively(call, attributes, shape);
  if (attributes.extent == op::PoolExtent::Global) {
    std::fill(shape.begin() + 2, shape.end(), 1);
    return pool_globally(call, attributes.kind, shape);
  }
  const std::vector<WindowAxis> window =
      resolve_window({attributes.kernel, attributes.strides, attributes.dilations, attributes.pad_mode, attributes.pads,
                      attributes.ceil_mode, true},
                     shape);
  std::ranges::transform(window, shape.begin() + 2, &WindowAxis::output);
  pool_channels_last(call, attributes.kind, shape,
                     [&](size_t axis) { return sliding_axis(window[axis], attributes.count_padding); });
}

}  // namespace

void pool_globally(Call& call, op::PoolKind kind, const Shape& shape) {
  if (call.layout(0) == Layout::Plain) return pool_planes(call, kind, shape);
  const Shape input = call.shape(0);
  pool_channels_last(call, kind, shape, [&](size_t axis) { return adaptive_axis(input[axis + 2], 1); });
}

void add_pool_ops(Registry& registry) { registry.add(plan_pool); }

}  // namespace bitfold
