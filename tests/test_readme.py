import re
from pathlib import Path

import reference
from support import assert_close

README = Path(__file__).parent.parent / "README.md"


def test_the_example_computes_what_its_comments_say():
    (code,) = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.S)
    names = {}
    exec(code, names)
    A, X = names["A"], names["X"]
    assert_close(names["H"], reference.spmm(A, X, "max"))
    assert_close(names["Z"], reference.fusedmm(A, X, X, "sigmoid"))
