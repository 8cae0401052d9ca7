// The planner's conversions: between layouts, between codes and real values, and from scattered channels.
#include <algorithm>
#include <map>

#include "encoder/idst.h"
#include "runtime_min/kernels/channel_copy.h"
#include "runtime_min/kernels/convert.h"
#include "runtime_min/plan/planner.h"

namespace bitfold {
namespace {

// Without data to run on, larger constants can only be weights, and are not worth reading.
constexpr int64_t kLargestShapeConstant = 1 << 16;

bool same_grid(const ChannelSource& source, const Quantization& wanted, int64_t channel) {
  const Quantization* given = source.operand->quantization;
  const auto along_channels = [&](const Quantization& quantization) {
    return !quantization.per_channel() || resolve_axis(quantization.axis, source.operand->rank()) == 1;
  };
  return given != nullptr && along_channels(*given) && along_channels(wanted) &&
         given->scale(source.channel) == wanted.scale(channel) &&
         given->zero_point(source.channel) == wanted.zero_point(channel);
}

bool codes_carry_over(const std::vector<ChannelSource>& channels, const Quantization& wanted) {
  for (size_t channel = 0; channel < channels.size(); ++channel) {
    if (!same_grid(channels[channel], wanted, static_cast<int64_t>(channel))) return false;
  }
  return true;
}

}  // namespace

void check_scale_count(const Value& value, const Shape& shape) {
  if (!value.quantization || !value.quantization->per_channel()) return;
  const int64_t channels = shape[resolve_axis(value.quantization->axis, shape.size())];
  require(std::ssize(value.quantization->scales) == channels, "tensor '{}' has {} scales for {} channels", value.name,
          value.quantization->scales.size(), channels);
}

Slot& Planner::slot(ValueId id) {
  Slot& entry = plan_.slots[static_cast<size_t>(id)];
  const Value& value = graph_[id];
  if (!entry.planned && value.is_constant()) {
    entry.dtype = value.packed ? DType::F32 : value.constant->dtype();
    entry.shape = value.packed ? value.packed->shape : value.constant->shape();
    entry.planned = true;
    entry.known = !options_.types_only ||
                  (value.constant && !value.constant->is_missing() && value.constant->size() <= kLargestShapeConstant);
  }
  return entry;
}

Tensor Planner::load_constant(ValueId id) const {
  const Value& value = graph_[id];
  return value.packed ? unpack(*value.packed) : value.constant->load();
}

Operand Planner::form(ValueId id, Layout layout, bool codes) {
  Slot& entry = slot(id);
  const Value& value = graph_[id];
  // A known value is converted now, even for a reader that runs later.
  const bool was_immediate = std::exchange(immediate_, immediate_ || entry.known);
  if (entry.forms.empty()) materialize(id, layout);

  const Quantization* quantization = codes && value.quantization ? &*value.quantization : nullptr;
  const auto distance = [&](const Operand& operand) {
    return (operand.quantization != quantization ? 2 : 0) + (operand.layout != layout ? 1 : 0);
  };
  const Operand nearest = touch(*std::ranges::min_element(entry.forms, {}, distance));
  Operand result = convert(nearest, layout, quantization);
  if (distance(nearest) != 0) entry.forms.push_back(result);
  immediate_ = was_immediate;
  return result;
}

void Planner::materialize(ValueId id, Layout layout) {
  Slot& entry = slot(id);
  const Value& value = graph_[id];
  const Quantization* quantization = value.quantization ? &*value.quantization : nullptr;
  if (entry.unrounded) {
    entry.forms = {convert(touch(*entry.unrounded), layout, quantization)};
  } else if (!entry.channels.empty()) {
    entry.forms = {gather_channels(entry, quantization)};
  } else if (entry.known) {
    const auto tensor = cache_.get({&value, 0}, [&] { return std::make_shared<const Tensor>(load_constant(id)); });
    entry.forms = {wrap(*static_cast<const Tensor*>(tensor.get()))};
  } else {
    entry.forms = {allocate(entry.dtype, entry.shape, Layout::Plain)};  // weights, when only types are wanted
  }
  entry.unrounded.reset();
  entry.channels.clear();
}

Operand Planner::gather_channels(const Slot& source, const Quantization* quantization) {
  const bool as_codes = quantization != nullptr && codes_carry_over(source.channels, *quantization);
  std::vector<Operand> tensors;
  std::map<const Operand*, size_t> numbers;
  std::vector<ChannelCopy::Pick> picks;
  for (const ChannelSource& channel : source.channels) {
    const auto [entry, added] = numbers.try_emplace(channel.operand.get(), tensors.size());
    if (added) {
      const Operand& operand = touch(*channel.operand);
      tensors.push_back(as_codes ? operand : convert(operand, Layout::ChannelsLast, nullptr));
    }
    picks.push_back({entry->second, channel.channel});
  }
  const Operand gathered = allocate(as_codes ? DType::U8 : source.dtype, source.shape, Layout::ChannelsLast,
                                    as_codes ? quantization : nullptr);
  std::vector<int64_t> widths;
  for (const Operand& tensor : tensors) widths.push_back(tensor.shape[1]);
  add_step([copy = ChannelCopy(picks, widths, size_of(gathered.dtype)), tensors, gathered] {
    std::vector<const uint8_t*> sources;
    for (const Operand& tensor : tensors) sources.push_back(tensor.data<uint8_t>());
    copy.run(sources, gathered.data<uint8_t>(), gathered.size() / gathered.shape[1]);
  });
  return convert(gathered, Layout::ChannelsLast, quantization);
}

Operand Planner::convert(const Operand& from, Layout layout, const Quantization* quantization) {
  Operand source = from;
  if (layouts_coincide(source.shape)) source.layout = layout;
  if (source.layout == layout && source.quantization == quantization) return source;
  if (source.layout != layout && source.quantization != quantization) {
    // The layout changes on the side where elements are bytes.
    return quantization != nullptr ? convert(convert(source, source.layout, quantization), layout, quantization)
                                   : convert(convert(source, layout, source.quantization), layout, nullptr);
  }
  const DType dtype = quantization != nullptr ? DType::U8 : source.quantization != nullptr ? DType::F32 : source.dtype;
  Operand result = allocate(dtype, source.shape, layout, quantization);
  if (source.layout != layout) {
    add_step([=] { change_layout(source.address(), result.address(), source.shape, size_of(dtype), layout); });
  } else if (quantization != nullptr) {
    add_step([source, result, grid = CodeGrid(*quantization, source.shape, layout)] {
      grid.quantize(source.data<float>(), result.data<uint8_t>());
    });
  } else {
    add_step([source, result, grid = CodeGrid(*source.quantization, source.shape, layout)] {
      grid.dequantize(source.data<uint8_t>(), result.data<float>());
    });
  }
  return result;
}

void Planner::define(ValueId id, const Operand& operand) {
  const Value& value = graph_[id];
  const Quantization* wanted = value.quantization ? &*value.quantization : nullptr;
  check_scale_count(value, operand.shape);
  Slot entry{.dtype = operand.quantization != nullptr ? DType::F32 : operand.dtype,
             .shape = operand.shape,
             .layout = operand.rank() < 3 ? Layout::Plain : operand.layout,
             .planned = true,
             .known = immediate_};
  require(wanted == nullptr || entry.dtype == DType::F32, "tensor '{}' has scales, but holds {} and not float32",
          value.name, to_string(entry.dtype));
  if (operand.quantization != nullptr && wanted != nullptr && *operand.quantization == *wanted) {
    entry.forms = {operand};
    entry.forms[0].quantization = wanted;
  } else if (wanted != nullptr) {
    entry.unrounded = convert(touch(operand), operand.layout, nullptr);
  } else {
    entry.forms = {operand};
  }
  slot(id) = std::move(entry);
}

void Planner::define_channels(ValueId id, Shape shape, std::vector<ChannelSource> channels) {
  const Value& value = graph_[id];
  check_scale_count(value, shape);
  if (channels.empty()) return define(id, allocate(DType::F32, std::move(shape), Layout::ChannelsLast));
  const Operand& first = *channels.front().operand;
  const DType dtype = first.quantization != nullptr ? DType::F32 : first.dtype;
  require(!value.quantization || dtype == DType::F32, "tensor '{}' has scales, but holds {} and not float32",
          value.name, to_string(dtype));
  // Readers may pick from this list in turn, unless the value rounds what it holds.
  const bool rounds = value.quantization && !codes_carry_over(channels, *value.quantization);
  slot(id) = {.dtype = dtype,
              .shape = std::move(shape),
              .layout = Layout::ChannelsLast,
              .planned = true,
              .known = immediate_,
              .channels = std::move(channels)};
  if (rounds) form(id, Layout::ChannelsLast, true);
}

}  // namespace bitfold
