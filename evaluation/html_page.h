// A self-contained page whose tables sort and filter. It needs no network, and runs no script but its own.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "evaluation/text.h"

namespace bitfold {

// `body` is HTML; `title` is text.
std::string html_page(std::string_view title, std::string_view body);

// Cells are text. `last_column`, unless it is empty, is HTML: a heading, then one cell a row.
std::string html_table(const Table& table, const std::vector<std::string>& last_column = {});

// `title` and `remark` are text. Empty if `content` is.
std::string html_section(std::string_view title, std::string_view remark, std::string_view content);

}  // namespace bitfold
