// Failures inside the launcher are exceptions. The handlers turn them into XLA errors.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_fp4::gpu {

// Throws the parts as one message: std::invalid_argument for a bad plan or buffer, and
// std::runtime_error for a failure of a driver or library.
template <typename Exception, typename... Parts>
[[noreturn]] void Throw(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Exception(message.str());
}

template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Throw<std::invalid_argument>(parts...);
}

}  // namespace jax_fp4::gpu
