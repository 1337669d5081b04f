"""The comparison that the other tests rest on."""

import numpy as np
import pytest
from support import assert_close

WANTED = np.outer([1e4, 1, 1e-6], np.arange(1, 9))


@pytest.mark.parametrize("row", range(3))
def test_each_row_is_held_to_its_own_size(row):
    found = WANTED.astype(np.float32)
    assert_close(found, WANTED)
    found[row] *= 1 + 1e-4
    with pytest.raises(AssertionError):
        assert_close(found, WANTED)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_special_values_must_be_in_the_same_places(special):
    changed = WANTED.copy()
    changed[1, 2] = special
    assert_close(changed, changed.copy())
    for found, wanted in ((changed, WANTED), (WANTED, changed)):
        with pytest.raises(AssertionError):
            assert_close(found, wanted)
