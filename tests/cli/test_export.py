import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import flashckpt
from flashckpt import Checkpointer, CheckpointWarning
from flashckpt.cli import commands
from flashckpt.export import exporter, safetensors
from harness import KILLED, Node, run_ranks
from harness.states import assert_same


def read(out):
    if out.is_dir():
        places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        return {name: load_file(out / file)[name] for name, file in places.items()}
    return load_file(out) if out.suffix == ".safetensors" else dict(torch.load(out))


def assert_tensors(out, expected):
    assert_same(dict(sorted(read(out).items())), dict(sorted(expected.items())))


@pytest.mark.parametrize("name", ["model.safetensors", "new/folders/model.pt", "gpt2-1.5b"])
def test_each_format_has_the_weights_without_the_prefix(cli, run, trained, tmp_path, name):
    answer = cli("export", run, tmp_path / name, "--key", "model", "--step", 10, "--json")
    assert (answer.code, answer.json["step"], answer.json["tensors"]) == (0, 10, 9)
    assert_tensors(tmp_path / name, trained[1][10])
    assert "differed between ranks" in answer.err and "model.1.running_mean" in answer.err
    assert not list(tmp_path.rglob(".flashckpt-export-*"))


def test_an_exported_gpt2_gives_the_same_logits(cli, saved, tmp_path):
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=32, vocab_size=500, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(20)[None]
    folder = saved({"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    for out, options in ((tmp_path / "all", []), (tmp_path / "once", ["--omit-tied"])):
        config.save_pretrained(out)
        assert cli("export", folder, out, "--key", "model", "--shard-size", "100kB", *options)[::2] == (0, "")
        assert len(list(out.glob("*.safetensors"))) > 1 and ("lm_head.weight" in read(out)) != bool(options)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(out)
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_shards_and_pipeline_stages_come_together(cli, folder, tmp_path):
    whole = torch.arange(7 * 5.0).reshape(7, 5)

    def save(rank):
        mesh = init_device_mesh("cpu", (3,))
        model = {f"by{dim}": distribute_tensor(whole, mesh, [Shard(dim)]) for dim in (0, 1)}
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(
                1, {"model": {**model, f"stage{rank}": whole + rank}, "own": torch.rand(1 << 15) + rank}
            )

    run_ranks(3, save)
    for out in (tmp_path / "model.safetensors", tmp_path / "model.pt"):
        assert cli("export", folder, out, "--key", "model")[::2] == (0, "")
        assert_tensors(out, {"by0": whole, "by1": whole, **{f"stage{n}": whole + n for n in range(3)}})
    answer = cli("export", folder, tmp_path / "all.safetensors")
    assert answer.code == 1 and "own differed between the ranks" in answer.err


def test_safetensors_keeps_every_dtype_that_it_has(cli, saved, tmp_path):
    noise = torch.randint(0, 2, (3, 8), dtype=torch.uint8)
    state = {dtype: noise.clone().view(getattr(torch, dtype)) for dtype in safetensors.DTYPES}
    state |= {
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 4),
        "odd ü": torch.ones(3, dtype=torch.int8),
    }
    answer = cli(
        "export", saved({**state, "array": np.arange(10_000), "lr": 0.1}), tmp_path / "all.safetensors"
    )
    assert_tensors(tmp_path / "all.safetensors", {**state, "array": torch.arange(10_000)})
    assert "left out: lr." in answer.err


@pytest.mark.parametrize("name", ["cast.safetensors", "cast.pt"])
def test_only_wide_floats_are_cast_and_overflow_is_reported(cli, saved, tmp_path, name):
    floats = {"fine": torch.tensor([0.1, torch.inf]), "large": torch.tensor([1e9], dtype=torch.float64)}
    others = {"count": torch.tensor(70_000), "fp8": torch.ones(2).to(torch.float8_e4m3fn)}
    answer = cli("export", saved(floats | others), tmp_path / name, "--dtype", "FP16")
    assert_tensors(tmp_path / name, {key: tensor.half() for key, tensor in floats.items()} | others)
    assert "became infinite in: large." in answer.err


def test_a_pt_file_keeps_nesting_values_and_ties(cli, saved, tmp_path):
    weight = torch.rand(4)
    cli(
        "export",
        saved({"a": [weight, (weight, 3)], 7: None}),
        tmp_path / "all.pt",
        "--dtype",
        "torch.bfloat16",
    )
    loaded = torch.load(tmp_path / "all.pt")
    assert_same(loaded, {"a": [weight.bfloat16(), (weight.bfloat16(), 3)], 7: None})
    assert loaded["a"][0].data_ptr() == loaded["a"][1][0].data_ptr()


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_a_key_may_end_inside_a_modules_names(cli, run, trained, tmp_path, suffix):
    assert cli("export", run, tmp_path / f"layer.{suffix}", "--key", "model.3.").code == 0
    assert_tensors(
        tmp_path / f"layer.{suffix}", {name: trained[1][20][f"3.{name}"] for name in ("weight", "bias")}
    )


@pytest.mark.parametrize(
    ("out", "options", "code", "words"),
    [
        ("m.safetensors", [], 1, "would be named a.b"),
        ("m.safetensors", ["--key", "wide"], 1, "has no complex128"),
        ("m.safetensors", ["--key", "text"], 2, "no tensors"),
        ("m.pt", ["--key", "a.b"], 2, "ambiguous"),
        ("m.pt", ["--key", "modle"], 2, "start with: a, wide, text"),
        ("m.pt", ["--dtype", "int8"], 2, "--dtype takes"),
        ("m.pt", ["--shard-size", "1GB"], 2, "is for a folder"),
        ("m", ["--shard-size", "1,5GB"], 2, "is not a size"),
        ("m.pt\r", [], 2, "white space"),
        ("m.gguf", [], 2, "Cannot write a .gguf"),
        ("m.pt", ["--step", "2"], 3, "It has 1."),
    ],
)
def test_what_cannot_be_done_is_refused_with_nothing_written(
    cli, awkward, tmp_path, out, options, code, words
):
    answer = cli("export", awkward, tmp_path / out, *options)
    assert answer.code == code and words in answer.err and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    def save(_):
        state = {
            "a.b": torch.ones(1),
            "a": {"b": torch.ones(2)},
            "wide": torch.ones(1, dtype=torch.complex128),
        }
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {**state, "text": "x"})

    folder = tmp_path_factory.mktemp("awkward")
    with Node() as node:
        run_ranks([node], save, group=False)
    return folder


def test_nothing_is_replaced(cli, run, tmp_path):
    (tmp_path / "hub").mkdir()
    for kept, out in (("m.pt", "m.pt"), ("file", "file/"), ("hub/model.safetensors", "hub")):
        (tmp_path / kept).write_text("precious")
        assert cli("export", run, f"{tmp_path}/{out}").code == 2
        assert (tmp_path / kept).read_text() == "precious"


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "hub", "."])
def test_damage_leaves_nothing_and_never_exports_an_older_save(cli, run, tmp_path, name):
    (file,) = run.glob("step-20/*.rank-1.distcp")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    answer = cli("export", run, tmp_path / name)
    assert answer.code == 1 and str(file) in answer.err and os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_a_full_disk_leaves_nothing(run, tmp_path, name, capsys):
    def export(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        return commands.dispatch(["export", str(run), str(tmp_path / name)])

    assert run_ranks(1, export, group=False) == [1] and os.listdir(tmp_path) == ["run"]
    assert f"Cannot write {tmp_path / name}: File too large." in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_in_mid_write_leaves_no_out(run, tmp_path, number):
    def export(_):
        read_all = exporter.read_all

        def interrupted(*arguments):
            if list(tmp_path.rglob("model-00002-*")):
                os.kill(os.getpid(), number)
            read_all(*arguments)

        exporter.read_all = interrupted
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        return commands.dispatch(["export", str(run), str(tmp_path / "hub"), "--shard-size", "2MB"])

    assert run_ranks(1, export, group=False) == [KILLED if number == signal.SIGKILL else 128 + number]
    assert not (tmp_path / "hub").exists()
    assert number == signal.SIGKILL or os.listdir(tmp_path) == ["run"]


def test_a_stages_placeholder_gives_way_to_another_stages_tensors(cli, folder, tmp_path):
    one, two = torch.ones(2), torch.full((2,), 2.0)
    stages = [
        {"head": None, "bias": None, "tail": [], "chunks": [{"a": one}], "loss": 0.5},
        {"head": {"w": two}, "bias": two + 1, "tail": [two + 2], "chunks": [{}, {"b": two + 3}], "loss": one},
    ]

    def save(rank):
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, stages[rank])

    run_ranks(2, save)
    joined = {**stages[1], "chunks": [{"a": one}, {"b": two + 3}], "loss": 0.5}
    with pytest.warns(CheckpointWarning, match=r"rank 0's: loss\.$"):
        assert_same(flashckpt.load(folder), joined)
    answer = cli("export", folder, tmp_path / "all.pt", "--json")
    assert answer.json["tensors"] == 5 and "lowest rank's: loss." in answer.err
    assert_same(read(tmp_path / "all.pt"), joined)
    cli("export", folder, tmp_path / "all.safetensors")
    flat = {"head.w": two, "bias": two + 1, "tail.0": two + 2, "chunks.0.a": one, "chunks.1.b": two + 3}
    assert_tensors(tmp_path / "all.safetensors", flat)
    cli("export", folder, tmp_path / "head.safetensors", "--key", "head")
    assert_tensors(tmp_path / "head.safetensors", {"w": two})


def test_a_cast_spares_an_optimizers_count_of_steps(cli, saved, tmp_path):
    folder = saved({"state": {"w": {"step": torch.tensor(1001.0), "scale": torch.tensor(2.0)}}})
    for name in ("all.pt", "all.safetensors"):
        cli("export", folder, tmp_path / name, "--key", "state.w", "--dtype", "bf16")
        assert_tensors(tmp_path / name, {"step": torch.tensor(1001.0), "scale": torch.tensor(2.0).bfloat16()})


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--step", 1], 3)])
def test_a_save_that_is_pruned_under_it_is_no_damage(cli, folder, tmp_path, monkeypatch, options, code):
    read_all = exporter.read_all
    with Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.save_checkpoint(1, {"w": torch.ones(3)}).wait()

        def overtaken(*arguments):
            monkeypatch.setattr(exporter, "read_all", read_all)
            ckpt.save_checkpoint(2, {"w": torch.zeros(3)}).wait()
            read_all(*arguments)

        monkeypatch.setattr(exporter, "read_all", overtaken)
        answer = cli("export", folder, out := tmp_path / "w.safetensors", *options)
    assert answer.code == code
    if options:
        assert "no committed save of step 1" in answer.err and not out.exists()
    else:
        assert_tensors(out, {"w": torch.zeros(3)})


def test_safetensors_needs_far_less_memory_than_the_save(saved, tmp_path):
    folder = saved({str(number): torch.ones(1 << 20) for number in range(48)})

    def export(_):
        before = psutil.Process().memory_info().rss
        code = commands.dispatch(["export", str(folder), str(tmp_path / "hub"), "--shard-size", "8MiB"])
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        return code, int(peak.split()[1]) * 1024 - before

    ((code, growth),) = run_ranks(1, export, group=False)
    assert code == 0 and growth < 96 << 20
