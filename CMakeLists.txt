# Builds the extension module. It needs no GPU toolkit, and no flags for a particular processor.
cmake_minimum_required(VERSION 3.18)
project(jax_fp4 LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

# From Python 3.12 on, scikit-build-core sets SKBUILD_SABI_COMPONENT to build for the stable ABI.
find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
if(NOT XLA_INCLUDE_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT EXISTS "${XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers were not found. Install jaxlib, or set XLA_INCLUDE_DIR.")
endif()

file(GLOB SOURCES CONFIGURE_DEPENDS ffi/*.cc ffi/cpu/*.cc ffi/gpu/*.cc)
nanobind_add_module(_jax_fp4_ffi NOMINSIZE STABLE_ABI ${SOURCES})
target_include_directories(_jax_fp4_ffi PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(_jax_fp4_ffi SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
target_link_libraries(_jax_fp4_ffi PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _jax_fp4_ffi LIBRARY DESTINATION .)
install(FILES ffi/_jax_fp4_ffi.pyi DESTINATION .)
