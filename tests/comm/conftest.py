import itertools

import pytest

from tests.comm.rig import End


@pytest.fixture
def ends():
    """`ends(count, shared=True)` gives that many, which know each other."""
    made = []

    def make(count, *, shared=True, **options):
        new = [End(index, shared=shared, **options) for index in range(count)]
        made.extend(new)
        for one, other in itertools.permutations(new, 2):
            one.meet(other)
        return new

    yield make
    for end in made:
        end.close()
