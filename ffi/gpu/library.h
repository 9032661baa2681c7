// A shared library opened at run time, so that building and importing need no GPU software.
#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>

#include "ffi/gpu/error.h"

namespace jax_fp4::gpu {

class Library {
 public:
  // Prefers a library that the process has loaded already: XLA's streams belong to that copy, and
  // JAX's plugin has found it, in a pip wheel or on the system. It is never closed.
  Library(std::initializer_list<const char*> names, const char* remedy) : remedy_(remedy) {
    std::string failures;
    for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* name : names) {
        name_ = name;
        if ((handle_ = dlopen(name, mode))) return;
        const char* failure = dlerror();
        if (failure && mode == RTLD_NOW) failures += std::string(failure) + ". ";
      }
    }
    Throw<std::runtime_error>("cannot open ", *names.begin(), ": ", failures, remedy_);
  }

  void* Find(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (!address) Throw<std::runtime_error>(name_, " has no ", symbol, ". ", remedy_);
    return address;
  }

 private:
  const char* remedy_;
  const char* name_ = nullptr;
  void* handle_ = nullptr;
};

// For a list of X(result, name, parameters), declares members found in a member `library`.
#define JAX_FP4_IMPORT(result, name, parameters) \
  result(*const name) parameters = reinterpret_cast<result(*) parameters>(library.Find(#name));

}  // namespace jax_fp4::gpu
