import itertools

import pytest

from tests.comm.rig import End
from tests.support.certificates import tls_environment


@pytest.fixture
def ends():
    """`ends(count, channel)` gives that many, which know each other."""
    made = []

    def make(count, channel="shared memory", *, connected=True, **options):
        new = [End(index, channel, **options) for index in range(count)]
        made.extend(new)
        for one, other in itertools.permutations(new, 2):
            one.meet(other)
        for one, other in itertools.combinations(new, 2) if channel == "tcp" and connected else ():
            one.connect(other)
        return new

    yield make
    for end in made:
        end.close()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return tls_environment(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def tls(certificates, monkeypatch):
    """Makes the channels behave as where Ray runs with TLS. A Ray that is running has read its settings."""
    for name, value in certificates.items():
        monkeypatch.setenv(name, value)
