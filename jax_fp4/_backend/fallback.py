"""The warning that is issued when a slower path is used."""

import warnings


class FallbackWarning(UserWarning):
    """jax_fp4 is using a slower path than usual. The result is the same.

    Each cause is reported once per process. Make it an error to forbid slow paths.

    Example:
        >>> import warnings, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", jax_fp4.FallbackWarning)
        ...     (jnp.ones((2, 64)) @ w).shape
        (2, 8)
    """


_reported: set[str] = set()


def warn(message: str, cause: str | None = None) -> None:
    """Issues a `FallbackWarning`, once per `cause` (by default, per message).

    While a filter makes it an error, it is raised every time.
    """
    cause = message if cause is None else cause
    if cause not in _reported or _is_error(message):
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _reported.add(cause)


def _is_error(message: str) -> bool:
    for action, text, category, module, _ in warnings.filters:
        matches = module is None and (text is None or text.match(message))
        if matches and issubclass(FallbackWarning, category):
            return action == "error"
    return False
