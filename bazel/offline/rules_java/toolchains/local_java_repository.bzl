"""Bazel loads this even when nothing is Java."""

def local_java_repository(**_kwargs):
    pass
