"""Builds the wheel, in a folder, since its name depends on the interpreter and the platform."""

def _wheel(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    arguments = ctx.actions.args()
    arguments.add(folder.path)
    arguments.add(ctx.file.pyproject)
    arguments.add_all(ctx.files.top_level)
    ctx.actions.run(
        executable = ctx.executable._tool,
        arguments = [arguments],
        inputs = [ctx.file.pyproject] + ctx.files.srcs + ctx.files.top_level,
        outputs = [folder],
        mnemonic = "Wheel",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([folder]))]

wheel = rule(
    implementation = _wheel,
    attrs = {
        "pyproject": attr.label(allow_single_file = True),
        "srcs": attr.label_list(allow_files = True, doc = "The files that `pyproject` names."),
        "top_level": attr.label_list(allow_files = True, doc = "Files to add beside the packages."),
        "_tool": attr.label(default = ":build_wheel", executable = True, cfg = "exec"),
    },
)
