// Einsum, as transposes, sums and matrix products.
#include <algorithm>
#include <cctype>

#include "converter/import/onnx/layer.h"

namespace bitfold {
namespace {

// A tensor with one letter per axis. Axes under an ellipsis get digits, counted from the last.
struct EinsumTerm {
  ValueId value = kNoValue;
  std::string labels;
};

bool has_label(std::string_view labels, char label) { return labels.find(label) != labels.npos; }

template <class Predicate>
std::string labels_where(std::string labels, const Predicate& keep) {
  std::erase_if(labels, [&](char label) { return !keep(label); });
  return labels;
}

std::string expand_ellipsis(std::string labels, size_t axes) {
  constexpr std::string_view kDigits = "76543210";
  const size_t dots = labels.find("...");
  require(axes <= kDigits.size(), "the equation does not fit the inputs' ranks");
  if (dots != labels.npos) labels.replace(dots, 3, kDigits.substr(kDigits.size() - axes));
  for (const char label : labels) {
    require(std::isalnum(static_cast<unsigned char>(label)) != 0, "the equation has a stray '{}'", label);
    if (std::ranges::count(labels, label) > 1) unsupported("a letter that repeats within one operand");
  }
  return labels;
}

// Sums over the axes that `order` lacks, and puts the others in that order.
ValueId arrange_axes(Builder& build, EinsumTerm term, const std::string& order) {
  Builder::Ints summed;
  for (size_t axis = 0; axis < term.labels.size(); ++axis) {
    if (!has_label(order, term.labels[axis])) summed.push_back(static_cast<int64_t>(axis));
  }
  if (!summed.empty()) term.value = build.reduce(op::ReduceKind::Sum, term.value, summed, false);
  const std::string left = labels_where(term.labels, [&](char label) { return has_label(order, label); });
  require(left.size() == order.size(), "the equation's result has a letter that no operand has");
  Builder::Ints perm;
  for (const char label : order) perm.push_back(static_cast<int64_t>(left.find(label)));
  return left == order ? term.value : build.transpose(term.value, perm);
}

// [batch..., rows..., columns...] as [batch..., rows, columns].
ValueId as_matrices(Builder& build, ValueId x, int64_t batch, int64_t rows, int64_t columns) {
  if (rows == 1 && columns == 1) return x;
  const ValueId height =
      rows == 0 ? build.ints({1}) : build.reduce(op::ReduceKind::Prod, build.dims(x, batch, batch + rows), {}, true);
  return build.reshape(x, build.concat({build.dims(x, 0, batch), height, build.ints({-1})}, 0));
}

EinsumTerm contract_terms(Builder& build, const EinsumTerm& a, const EinsumTerm& b, const std::string& needed) {
  const auto part = [&](const EinsumTerm& own, const EinsumTerm& other, bool shared, bool kept) {
    return labels_where(own.labels, [&](char label) {
      return has_label(other.labels, label) == shared && has_label(needed, label) == kept;
    });
  };
  const std::string batch = part(a, b, true, true);
  const std::string inner = part(a, b, true, false);
  const std::string rows = part(a, b, false, true);
  const std::string columns = part(b, a, false, true);
  const ValueId left = arrange_axes(build, a, batch + rows + inner);
  const ValueId right = arrange_axes(build, b, batch + inner + columns);
  const int64_t lead = std::ssize(batch);
  const ValueId left_matrices = as_matrices(build, left, lead, std::ssize(rows), std::ssize(inner));
  ValueId product =
      build.matmul(left_matrices, as_matrices(build, right, lead, std::ssize(inner), std::ssize(columns)));
  if (rows.size() != 1 || columns.size() != 1) {
    product = build.reshape(product,
                            build.concat({build.dims(product, 0, lead), build.dims(left, lead, lead + std::ssize(rows)),
                                          build.dims(right, lead + std::ssize(inner), Builder::kEnd)},
                                         0));
  }
  return {product, batch + rows + columns};
}

}  // namespace

ValueId onnx_einsum(OnnxLayer& layer) {
  constexpr size_t kMostOperands = 16;
  if (layer.inputs().size() > kMostOperands) unsupported("more than {} operands", kMostOperands);
  std::string equation = layer.text("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string operands = equation.substr(0, arrow) + ",";

  std::vector<EinsumTerm> terms;
  size_t broadcast_axes = 0;
  for (size_t start = 0; start < operands.size(); start = operands.find(',', start) + 1) {
    const std::string labels = operands.substr(start, operands.find(',', start) - start);
    const ValueId x = layer.input(terms.size());
    const size_t axes = labels.find("...") != labels.npos ? layer.known_rank(x) + 3 - labels.size() : 0;
    terms.push_back({x, expand_ellipsis(labels, axes)});
    broadcast_axes = std::max(broadcast_axes, axes);
  }
  require(terms.size() == layer.inputs().size(), "the equation has fewer operands than the node has inputs");

  std::string result =
      labels_where(operands, [&](char label) { return label >= 'A' && std::ranges::count(operands, label) == 1; });
  std::ranges::sort(result);
  result = expand_ellipsis(arrow == equation.npos ? "..." + result : equation.substr(arrow + 2), broadcast_axes);

  EinsumTerm total = terms[0];
  for (size_t next = 1; next < terms.size(); ++next) {
    std::string needed = result;
    for (size_t later = next + 1; later < terms.size(); ++later) needed += terms[later].labels;
    total = contract_terms(layer.build, total, terms[next], needed);
  }
  return arrange_axes(layer.build, total, result);
}

}  // namespace bitfold
