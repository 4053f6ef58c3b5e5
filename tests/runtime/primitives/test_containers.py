import numpy as np

from quantir.runtime.primitives.containers import Elements


def test_appending_copies_neither_the_list_nor_the_earlier_tensors():
    chain = [Elements.of([])]
    for n in range(100):
        chain.append(chain[-1].inserted(n, np.array(n)))
    assert all(each.shared is chain[0].shared for each in chain)
    assert [list(each) for each in chain] == [list(range(n)) for n in range(101)]
    assert list(chain[2].inserted(2, np.array(-1))) == [0, 1, -1]
    assert list(chain[3]) == [0, 1, 2]
