"""Bazel loads these even when nothing is Java."""

def rules_java_dependencies():
    pass

def rules_java_toolchains():
    pass
