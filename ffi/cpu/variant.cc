#include "ffi/cpu/variant.h"

namespace jax_fp4::cpu {

const std::vector<const Variant*>& SupportedVariants() {
  // Never destroyed: XLA's threads may outlive static objects.
  static const auto* const supported = [] {
    const Variant* const all[] = {
#if JAX_FP4_AMX
        &kAmx,
#endif
#if defined(__x86_64__)
        &kAvx512,
        &kAvx2,
#endif
        &kPortable,
    };
    auto* found = new std::vector<const Variant*>;
    for (const Variant* variant : all) {
      if (variant->is_supported()) found->push_back(variant);
    }
    return found;
  }();
  return *supported;
}

}  // namespace jax_fp4::cpu
