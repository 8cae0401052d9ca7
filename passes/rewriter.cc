#include "passes/rewriter.h"

#include <algorithm>
#include <array>
#include <utility>

namespace bitfold {
namespace {

// A lazy constant that would take more steps than this to load is computed once and kept.
constexpr int kMostLoadSteps = 16;

// The nodes that stand for one of the user's layers lie close together, so repeats are sought only nearby.
void append_origins(std::vector<Origin>& origins, std::vector<Origin> more) {
  constexpr int64_t kNearby = 8;
  if (origins.empty()) {
    origins = std::move(more);
    return;
  }
  for (Origin& origin : more) {
    const auto same = [&](const Origin& other) { return other.name == origin.name && other.type == origin.type; };
    if (std::none_of(origins.end() - std::min(kNearby, std::ssize(origins)), origins.end(), same)) {
      origins.push_back(std::move(origin));
    }
  }
}

// What rules take for granted. The runtime checks the rest.
void check_ends(const Node& node) {
  constexpr std::array kSeveralOutputs{op::Op::Split, op::Op::TopK, op::Op::Recurrent, op::Op::MulticlassNms,
                                       op::Op::If};
  if (node.input(0) == kNoValue) fail("{} lacks its first input", node.describe());
  const auto is_present = [](ValueId id) { return id != kNoValue; };
  if (std::ranges::count(kSeveralOutputs, node.op.type) == 0 &&
      std::any_of(node.outputs.begin() + 1, node.outputs.end(), is_present)) {
    fail("{} has {} outputs; it gives one", node.describe(), node.outputs.size());
  }
}

}  // namespace

void Rewriter::sweep(const std::vector<Rule>& rules) {
  count_readers();
  for (Node& node : std::exchange(graph.nodes, {})) {
    visit(std::move(node), rules);
    while (!pending_.empty()) {
      Node next = std::move(pending_.back());
      pending_.pop_back();
      visit(std::move(next), rules);
    }
  }
  for (Node& node : done_) {
    if (!node.outputs.empty()) graph.nodes.push_back(std::move(node));
  }
  done_.clear();
  follow_merges(graph.outputs);
}

void Rewriter::count_readers() {
  entries_.assign(graph.values.size(), {});
  for (const Node& node : graph.nodes) hold(node.inputs);
  hold(graph.outputs);
  for (const ValueId id : graph.outputs) entries_[id].is_output = true;
}

void Rewriter::visit(Node node, const std::vector<Rule>& rules) {
  follow_merges(node);
  if (is_read(node)) check_ends(node);
  const bool dealt_with =
      !is_read(node) || std::ranges::any_of(rules, [&](const Rule& rule) { return rule(*this, node); });
  if (!dealt_with) {
    Node& kept = done_.emplace_back(std::move(node));
    for (const ValueId id : kept.outputs) {
      if (id != kNoValue) entries_[id].producer = &kept;
    }
    return;
  }
  std::vector<Origin> origins = release(node.inputs);
  append_origins(origins, std::move(node.origins));
  if (absorber_ != nullptr) {
    append_origins(std::exchange(absorber_, nullptr)->origins, std::move(origins));
  } else if (!replacements_.empty()) {
    if (replacements_[0].origins.empty()) replacements_[0].origins = std::move(origins);
    std::move(replacements_.rbegin(), replacements_.rend(), std::back_inserter(pending_));
    replacements_.clear();
  }
}

void Rewriter::follow_merges(std::vector<ValueId>& ids) const {
  for (ValueId& id : ids) {
    while (id != kNoValue && entries_[id].merged_into != kNoValue) id = entries_[id].merged_into;
  }
}

void Rewriter::follow_merges(Node& node) const {
  follow_merges(node.inputs);
  for (Block& block : node.blocks) {
    for (Node& inner : block.nodes) follow_merges(inner);
    follow_merges(block.outputs);
  }
}

bool Rewriter::is_read(const Node& node) const {
  return std::ranges::any_of(node.outputs, [&](ValueId id) { return id != kNoValue && readers(id) > 0; });
}

void Rewriter::hold(std::span<const ValueId> ids) {
  for (const ValueId id : ids) {
    if (id != kNoValue) ++entries_[id].readers;
  }
}

std::vector<Origin> Rewriter::release(std::vector<ValueId> ids) {
  std::vector<Node*> removed;
  while (!ids.empty()) {
    const ValueId id = ids.back();
    ids.pop_back();
    if (id == kNoValue || --entries_[id].readers > 0) continue;
    Node* node = std::exchange(entries_[id].producer, nullptr);
    if (node == nullptr || node->outputs.empty() || is_read(*node)) continue;
    ids.insert(ids.end(), node->inputs.begin(), node->inputs.end());
    node->outputs.clear();
    removed.push_back(node);
  }
  std::vector<Origin> origins;
  for (auto node = removed.rbegin(); node != removed.rend(); ++node)
    append_origins(origins, std::move((*node)->origins));
  return origins;
}

Node* Rewriter::producer(ValueId id) {
  return id == kNoValue || graph[id].quantization ? nullptr : entries_[id].producer;
}

const Constant* Rewriter::constant(ValueId id) const {
  if (id == kNoValue) return nullptr;
  const Value& value = graph[id];
  return value.constant && !value.constant->is_missing() && !value.quantization ? &*value.constant : nullptr;
}

std::optional<std::vector<int64_t>> Rewriter::ints(ValueId id) const {
  const Constant* found = constant(id);
  if (found == nullptr || (found->dtype() != DType::I64 && found->dtype() != DType::I32)) return std::nullopt;
  return found->load().to_ints();
}

std::optional<float> Rewriter::scalar(ValueId id, ValueId other) const {
  const Constant* found = constant(id);
  if (found == nullptr || found->dtype() != DType::F32 || found->size() != 1) return std::nullopt;
  if (found->shape().size() > shapes.rank(other).value_or(0)) return std::nullopt;
  return *found->load().data<float>();
}

ValueId Rewriter::add_value(DType dtype, std::vector<Shape> tries) {
  const ValueId id = graph.add_value();
  graph[id].dtype = dtype;
  entries_.emplace_back();
  shapes.set(id, std::move(tries));
  return id;
}

ValueId Rewriter::add_constant(Constant constant, std::span<const ValueId> sources) {
  const ValueId id = add_value(constant.dtype(), {});
  set_constant(id, std::move(constant), sources);
  return id;
}

void Rewriter::set_constant(ValueId id, Constant constant, std::span<const ValueId> sources) {
  load_steps_.resize(graph.values.size());
  int steps = 0;
  for (const ValueId source : sources) steps += source == kNoValue ? 0 : 1 + load_steps_[source];
  const bool keep = steps > kMostLoadSteps && !constant.is_missing();
  load_steps_[id] = keep ? 0 : steps;
  graph.set_constant(id, keep ? Constant(constant.load()) : std::move(constant));
  graph[id].dim_names.clear();
}

void Rewriter::set_input(Node& node, size_t index, ValueId id) {
  hold({&id, 1});
  const ValueId previous = node.input(index);
  node.set_input(index, id);
  append_origins(node.origins, release({previous}));
}

bool Rewriter::replace(Node node) {
  hold(node.inputs);
  replacements_.push_back(std::move(node));
  return true;
}

bool Rewriter::can_merge(ValueId output, ValueId source) {
  return !graph[output].quantization &&
         (!is_output(output) || (entries_[source].producer != nullptr && !is_output(source)));
}

bool Rewriter::bypass(ValueId output, ValueId source) {
  if (!can_merge(output, source)) return replace(op::IdentityT{}, {source}, {output});
  Value& from = graph[output];
  Value& to = graph[source];
  if (is_output(output)) {
    to.name = std::move(from.name);
    to.shape = from.shape;
    to.dim_names = from.dim_names;
    entries_[source].is_output = true;
  }
  if (to.trained_ranges.empty()) to.trained_ranges = from.trained_ranges;
  entries_[source].readers += std::exchange(entries_[output].readers, 0);
  entries_[output].merged_into = source;
  return true;
}

bool Rewriter::absorb(Node& earlier, const Node& current) {
  entries_[earlier.outputs[0]].producer = nullptr;
  // It moves to the current node's place, after whatever it now reads.
  absorber_ = &done_.emplace_back(std::move(earlier));
  earlier.outputs.clear();  // NOLINT(bugprone-use-after-move): no outputs marks its old place as empty
  absorber_->outputs = current.outputs;
  entries_[current.outputs[0]].producer = absorber_;
  return true;
}

}  // namespace bitfold
