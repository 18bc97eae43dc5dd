"""Resumes one training through `torch.save` and through flashckpt, and compares the two."""

import io
import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import flashckpt
from flashckpt import Checkpointer
from harness import missing_tool, run_ranks
from harness.ranks import RankServer

LIBRARIES = Path(__file__).parents[2] / ".venv-libraries"
_SERVER = RankServer(
    *("torch._dynamo", "torch.distributed.fsdp", "flashckpt.checkpointer", "flashckpt.restore.load"),
    *("torchao.optim", "torchao.float8", "omegaconf"),
    python_path=[LIBRARIES],
)


def with_libraries(ranks, function, *arguments, **options):
    """Runs ranks that can import torchao, bitsandbytes and the other third-party libraries."""
    if not LIBRARIES.is_dir():
        missing_tool("needs `make .venv-libraries`")
    return run_ranks(ranks, function, *arguments, server=_SERVER, **options)


class StockIsInexactError(AssertionError):
    """`torch.save` itself does not resume this training exactly, so it sets no standard."""


def mlp(width=8):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))


def trained_by(model, optimizer=torch.optim.Adam, **options):
    return {
        "model": model,
        "optimizer": optimizer([p for p in model.parameters() if p.requires_grad], **options),
    }


def step(state):
    state["optimizer"].zero_grad()
    loss = (state["model"](torch.randn(5, 6)).float() - torch.randn(5, 3)).square().mean()
    loss.backward()
    state["optimizer"].step()
    return loss.item()


def run(state, steps, train=step):
    """Returns what each step gives, as text so that a NaN equals itself."""
    return [(torch.manual_seed(number), repr(train(state)))[1] for number in steps]


def fresh(make, seed):
    torch.manual_seed(seed)
    return make()


def assert_resumes_like_stock(
    folder, make, train=step, *, remake=None, steps=4, foreign=True, stock=True, strict=True, **options
):
    """Checks a resume from memory, from disk and, with `foreign`, from the file that `torch.save` wrote.

    `remake` builds the side that resumes. Without `stock`, only the unbroken run is the yardstick.
    """
    folder.mkdir(exist_ok=True)
    folder, later = Path(tempfile.mkdtemp(dir=folder)), range(steps, 2 * steps)
    run(live := fresh(make, 1), range(steps), train)
    if stock:
        torch.save({key: part.state_dict() for key, part in live.items()}, file := io.BytesIO())
        (folder / "stock.pt").write_bytes(file.getvalue())
    resumed = {}
    with Checkpointer(folder / "run", **options) as ckpt:
        ckpt.save_checkpoint(steps, live).wait()
        expected = run(live, later, train)
        if stock:
            state = fresh(remake or make, 2)
            for key, saved in torch.load(folder / "stock.pt", weights_only=False).items():
                is_lenient = isinstance(state[key], nn.Module) and not strict
                state[key].load_state_dict(saved, **{"strict": False} if is_lenient else {})
            if run(state, later, train) != expected:
                raise StockIsInexactError
        resumed["memory"] = fresh(remake or make, 2)
        assert ckpt.restore(resumed["memory"], strict=strict).source == "memory"
    resumed["disk"] = fresh(remake or make, 3)
    flashckpt.load(folder / "run", resumed["disk"], strict=strict, allow_pickle="allow_pickle" in options)
    if stock and foreign:
        resumed["torch.save"] = fresh(remake or make, 4)
        flashckpt.load(folder / "stock.pt", resumed["torch.save"], strict=strict, allow_pickle=True)
    for source, state in resumed.items():
        assert run(state, later, train) == expected, source
    dcp_to_torch_save(folder / f"run/step-{steps}", folder / "converted.pt")  # stock DCP reads all of it
    shutil.rmtree(folder)
