#include "converter/export/refusals.h"

#include "converter/import/builder.h"

namespace bitfold {

bool Refusals::attempt(const Node& node, const std::function<void()>& write) {
  try {
    write();
    return true;
  } catch (const UnsupportedError& error) {
    const std::string_view what = error.what();
    first_nodes_.emplace(fmt::format("{}{}{}", node.type(), what.empty() ? "" : " with ", what), node.name());
    return false;
  } catch (const InputError& error) {
    fail("{}: {}", node.describe(), error.what());
  }
}

void Refusals::fail_if_any(std::string_view format) const {
  if (first_nodes_.empty()) return;
  std::string list;
  for (const auto& [what, node] : first_nodes_) list += fmt::format("\n  {}, first at '{}'", what, node);
  fail("these cannot be written for {}; cut the model with --outputs, or choose another format:{}", format, list);
}

}  // namespace bitfold
