load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "xla_ffi",
    hdrs = glob(["xla_files/xla/ffi/api/*.h"]),
    includes = ["xla_files"],
)

cc_library(
    name = "nanobind",
    srcs = ["nanobind_files/src/nb_combined.cpp"],
    hdrs = glob([
        "nanobind_files/**/*.h",
        "python_files/**/*.h",
    ]),
    copts = [
        "-std=c++17",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
    ],
    includes = [
        "nanobind_files/ext/robin_map/include",
        "nanobind_files/include",
        "python_files",
    ],
    textual_hdrs = glob(["nanobind_files/src/*.cpp"]),
)

py_runtime(
    name = "runtime",
    interpreter_path = "%{interpreter}",
    python_version = "PY3",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
