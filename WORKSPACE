# Read only with --config=offline. Otherwise, see MODULE.bazel.
workspace(name = "jax_fp4")

load("//bazel:workspace.bzl", "jax_fp4_workspace")

jax_fp4_workspace()
