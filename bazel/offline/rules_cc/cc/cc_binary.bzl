"""The built-in rule."""

cc_binary = native.cc_binary
