"""Starting Ray so that it talks to nothing beyond this machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def offline_ray() -> Iterator[None]:
    """For a Ray started inside the block. A cluster named by RAY_ADDRESS is reached as usual."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        # Even with statistics and the dashboard off, this process asks three clouds' metadata services where it
        # runs. Ray has no option to leave it out, and Flower needs nothing from it.
        stack.enter_context(patch("ray._private.services.start_api_server", return_value=("", None)))
        if os.environ.get("RAY_ADDRESS", "local") == "local":
            # Loopback only, on Linux too. Otherwise Ray finds its address by way of a public name server.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        yield
