import pytest

from tests.support.kernel_builds import all_builds


@pytest.fixture(scope="session", autouse=True)
def _compiled():
    """Build the servers outside any property test, which would retry a failed build for ever."""
    for library in all_builds().values():
        with pytest.raises(ValueError, match="operands fail"):
            library("softmax")()
