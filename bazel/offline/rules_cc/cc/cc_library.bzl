"""The built-in rule."""

cc_library = native.cc_library
