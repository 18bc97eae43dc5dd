"""The example of docs/adapters.md works as it is printed. It runs in a rank, since it registers for good."""

import re
from pathlib import Path

import pytest
import torch

import flashckpt
from flashckpt import Checkpointer, MismatchError, UnsupportedValueError
from flashckpt.adapters.base import ObjectAdapter
from harness import run_ranks
from harness.states import assert_same

EXAMPLE = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/adapters.md").read_text(), re.S
)[1]


def test_the_documented_adapter_is_all_that_a_tensor_subclass_needs(folder):
    def job(_):
        tensor_class, adapter_class = EXAMPLE.split("class ScaledTensorAdapter")
        exec(tensor_class, names := {})

        def module(value, size=3):
            made = torch.nn.Linear(2, 2)
            codes = torch.full((size,), value, dtype=torch.int8)
            made.register_buffer("table", names["ScaledTensor"](codes, torch.tensor(value / 2)))
            return made

        with Checkpointer(folder) as ckpt:
            with pytest.raises(UnsupportedValueError, match=r"model\.table: it is a ScaledTensor"):
                ckpt.save_checkpoint(1, {"model": module(7)})
            exec(f"class ScaledTensorAdapter{adapter_class}", names)
            ckpt.save_checkpoint(2, {"model": module(7), "list": [module(9).table]})
            ckpt.restore(state := {"model": module(0), "list": [module(0).table]})
            assert (state["model"].table.codes.tolist(), state["model"].table.scale.item()) == ([7] * 3, 3.5)
            assert state["list"][0].codes.tolist() == [9] * 3
            with pytest.raises(MismatchError, match=r"model\.table\.codes is int8 \[3\]"):
                ckpt.restore({"model": module(0, size=4)})

            optimizer = torch.optim.SGD(state["model"].parameters())
            optimizer.state[state["model"].weight]["moment"] = module(1).table
            with pytest.raises(UnsupportedValueError, match="cannot be rebuilt in a fresh optimizer"):
                ckpt.save_checkpoint(3, {"optimizer": optimizer})

    run_ranks(1, job, group=False)
    expected = {"codes": torch.full((3,), 7, dtype=torch.int8), "scale": torch.tensor(3.5)}
    assert_same(flashckpt.load(folder)["model"]["table"], expected)


def test_an_object_adapter_needs_three_methods(folder):
    def job(_):
        class Buffer:
            def __init__(self, fill):
                self.rows, self.cursor = torch.full((4,), fill), fill

        class BufferAdapter(ObjectAdapter):
            @classmethod
            def handles(cls, value):
                return isinstance(value, Buffer)

            def read(self):
                return {"rows": self.value.rows, "cursor": self.value.cursor}

            def load(self, contents):
                self.value.cursor = contents["cursor"]

        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {"buffer": Buffer(5)})
            ckpt.restore({"buffer": (live := Buffer(0))})
        return live.rows.tolist(), live.cursor

    assert run_ranks(1, job, group=False) == [([5] * 4, 5)]
