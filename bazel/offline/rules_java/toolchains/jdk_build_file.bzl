"""Bazel loads this even when nothing is Java."""

JDK_BUILD_TEMPLATE = ""
