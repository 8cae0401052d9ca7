#include "cli/console.h"

#include <fmt/format.h>

#include <algorithm>
#include <ostream>
#include <stdexcept>

#include "evaluation/text.h"

namespace bitfold {

void Console::erase_bar() {
  if (bar_shown_) err_ << "\r\033[K" << std::flush;
  bar_shown_ = false;
}

void Console::result(std::string_view text) {
  erase_bar();
  if (!(out_ << text << std::flush)) throw std::runtime_error("cannot write to standard output");
}

void Console::message(std::string_view text) {
  erase_bar();
  err_ << "bitfold: " + printable_lines(text) + '\n' << std::flush;
}

void Console::progress(std::string_view stage, size_t done, size_t total) {
  constexpr size_t kBarWidth = 30;
  const auto now = std::chrono::steady_clock::now();
  if (done >= total) return erase_bar();
  if (!is_terminal_ || now - drawn_ < std::chrono::milliseconds(80)) return;
  err_ << fmt::format("\r\033[K{} [{:<{}}] {}/{}", stage, std::string(kBarWidth * done / total, '#'), kBarWidth, done,
                      total)
       << std::flush;
  bar_shown_ = true;
  drawn_ = now;
}

Listener Console::listener() {
  return {[this](const std::string& line) { message(line); },
          [this](std::string_view stage, size_t done, size_t total) { progress(stage, done, total); }};
}

}  // namespace bitfold
