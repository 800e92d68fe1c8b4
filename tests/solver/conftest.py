from importlib.util import find_spec

import pytest


@pytest.fixture(params=["bundled", "cyipopt"])
def backend(request):
    """Each backend in turn. The Ipopt loaded first serves both, so `-k cyipopt` tests the user's own."""
    if request.param == "cyipopt" and find_spec("cyipopt") is None:
        pytest.skip("needs cyipopt, built against an Ipopt library")
    return request.param
