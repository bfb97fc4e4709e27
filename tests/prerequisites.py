"""What happens to a test whose oracle is not installed."""

import os

import pytest


def missing(reason):
    """Skip the test. Under `CI=true`, fail it: there a skip would pass for a check."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason} (CI=true allows no skip for that)", pytrace=False)
    pytest.skip(reason)
