#pragma once

#include <chrono>
#include <iosfwd>
#include <string>
#include <string_view>

#include "pipeline/jobs.h"

namespace bitfold {

// Results go to `out`; messages, and on a terminal a progress bar, to `err`.
class Console {
 public:
  Console(std::ostream& out, std::ostream& err, bool is_terminal) : out_(out), err_(err), is_terminal_(is_terminal) {}

  // Throws if the text cannot be written.
  void result(std::string_view text);
  void message(std::string_view text);
  void progress(std::string_view stage, size_t done, size_t total);

  // Prints here, and must not outlive this.
  Listener listener();

 private:
  void erase_bar();

  std::ostream& out_;
  std::ostream& err_;
  bool is_terminal_;
  bool bar_shown_ = false;
  std::chrono::steady_clock::time_point drawn_;
};

}  // namespace bitfold
