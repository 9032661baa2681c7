"""The built-in rule."""

cc_test = native.cc_test
