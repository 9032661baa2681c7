"""What MODULE.bazel does, for a WORKSPACE file."""

load(":python_environment.bzl", "python_environment")

def jax_fp4_workspace():
    python_environment(name = "jax_fp4_python")
    native.register_toolchains("@jax_fp4_python//:toolchain")
