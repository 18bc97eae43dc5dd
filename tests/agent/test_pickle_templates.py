import pickle

import numpy as np
import pytest

from flashckpt_agent.disk.pickle_templates import INTEGER, RECALL, fill
from flashckpt_proto.formats import opcodes as op


@pytest.mark.parametrize("count", [0, 1, 50])
@pytest.mark.parametrize("top", [255, 256, 65535, 65536, 2**31 - 1, 2**31, 2**48])
def test_numbers_of_every_width_unpickle_as_they_were(count, top):
    slot = min(top, 70_000)
    rows = np.array([[top - n, slot, n] for n in range(count)], np.int64).reshape(-1, 3)
    template = op.tuple_of([INTEGER, op.text("100%"), RECALL, INTEGER])
    data = (
        op.START + op.text("kept") + op.remember(slot) + op.POP + op.list_of([fill(template, rows)]) + op.STOP
    )
    assert pickle.loads(data) == [(top - n, "100%", "kept", n) for n in range(count)]
