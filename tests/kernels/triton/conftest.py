import pytest


@pytest.fixture(params=["interpreter", pytest.param("device", marks=pytest.mark.gpu)])
def run(request):
    """`run(kernel, problem, target, inputs, config)`. A device stands in for the named target."""
    return request.getfixturevalue(f"run_on_{request.param}")
