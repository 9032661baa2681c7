"""A repository for one Python interpreter and the headers of the packages installed in it."""

_QUERY = """
import json, sys, sysconfig, jaxlib, nanobind
print(json.dumps({
    "interpreter": sys.executable,
    "python": sysconfig.get_path("include"),
    "xla": jaxlib.__path__[0] + "/include",
    "nanobind": nanobind.__path__[0],
}))
"""

def _python_environment(ctx):
    name = ctx.getenv("JAX_FP4_PYTHON") or "python3"
    ctx.getenv("PATH")  # So that activating another environment reruns this rule.
    result = ctx.execute([name, "-c", _QUERY])
    if result.return_code:
        fail(
            ("{} cannot import jaxlib and nanobind. Install them, or set JAX_FP4_PYTHON to an " +
             "interpreter that has them; see docs/internals/building.md.\n{}").format(name, result.stderr),
        )
    paths = json.decode(result.stdout)
    for folder in ["python", "xla", "nanobind"]:
        ctx.symlink(paths[folder], folder + "_files")
    ctx.template("BUILD.bazel", ctx.attr._template, {"%{interpreter}": paths["interpreter"]})

python_environment = repository_rule(
    implementation = _python_environment,
    attrs = {"_template": attr.label(default = Label(":python_environment.BUILD"))},
    configure = True,
    local = True,
)
