#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace bitfold {

// Something the user can fix: a bad file, option or shape. Every other exception is a fault of ours or the machine's.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws an InputError. Say what was found and what is accepted; callers add the file and node with `in_context`.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::vformat(message, fmt::make_format_args(args...)));
}

// The arguments are evaluated even when the condition holds, so use `fail` where they are costly.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

// Runs `work`, putting "context: " before the message of any InputError.
template <class Work>
decltype(auto) in_context(std::string_view context, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    fail("{}: {}", context, error.what());
  }
}

}  // namespace bitfold
