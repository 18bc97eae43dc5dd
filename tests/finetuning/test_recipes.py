"""The fine-tuning recipes run as written, and lose nothing to `kill -9`.

They download distilgpt2.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from harness import missing_tool
from harness.states import assert_same

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
STEPS, KILLED_AT = 6, 4
A_STEP = re.compile(r"\{'loss': |step \d+ loss ")
COMPARING_LOGITS = """
import runpy, sys
import peft, torch, transformers

sys.argv.pop(0)
recipe = runpy.run_path(sys.argv[0], run_name="__main__")
args, trainer = recipe["args"], recipe["trainer"]
if trainer.args.should_save:
    options = {"quantization_config": recipe.get("in_4_bits"), "device_map": {"": "cpu"}}
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, **options)
    opened = peft.PeftModel.from_pretrained(base, f"{args.folder}/checkpoint-{args.steps}")
    tokens = torch.arange(100, 116)[None]
    with torch.no_grad():
        live = trainer.model.eval()(tokens).logits
        assert torch.equal(opened(tokens).logits, live)
        with opened.disable_adapter():
            assert not torch.equal(opened(tokens).logits, live)
    print("the logits are equal")
"""


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    """Puts the recipes' libraries on the path of subprocesses, which then use one CPU thread each."""
    folders = [ROOT / ".venv-finetuning", ROOT / ".venv-libraries"]
    if not all(map(Path.is_dir, folders)):
        missing_tool("needs `make .venv-finetuning .venv-libraries`")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    for name, value in (("CUDA_VISIBLE_DEVICES", ""), ("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")):
        monkeypatch.setenv(name, value)


def train(recipe, folder, *options, ranks=1, through=None, kill=None):
    """Returns what a recipe prints. `kill` gets a worker once that has made step KILLED_AT."""
    script = str(EXAMPLES / recipe)
    command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", f"--max-restarts={1 if kill else 0}"]
    command += [through, script] if through else [script]
    command += [folder, f"--steps={STEPS}", "--save-steps=2", *options]
    printed, steps = "", 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        try:
            for line in launcher.stdout:
                printed += line
                steps += bool(A_STEP.search(line))
                if kill and steps == KILLED_AT:
                    children = psutil.Process(launcher.pid).children()
                    kill([child for child in children if script in child.cmdline()][-1])
                    kill = None
        except BaseException:
            launcher.terminate()
            raise
    assert launcher.returncode == 0 and not kill, printed
    assert "CheckpointWarning" not in printed, printed
    return printed


def losses(printed):
    """Returns each loss with its step, so a step that was repeated with another loss is there twice."""
    return set(re.findall(r"^step (\d+) (loss|held-out loss) (\S+)$", printed, re.MULTILINE))


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("lora_trainer.py", 1),
        ("lora_trainer.py --frozen=omit", 1),
        ("lora_trainer.py --qlora", 1),
        ("lora_trainer.py --qlora --frozen=omit", 1),
        ("trl_sft.py", 2),
    ],
)
def test_an_adapter_resumes_exactly_and_opens_with_peft(tmp_path, command, ranks):
    recipe, *options = command.split()
    (wrapper := tmp_path / "comparing_logits.py").write_text(COMPARING_LOGITS)
    printed = train(recipe, tmp_path / "unbroken", *options, ranks=ranks, through=wrapper)
    assert "the logits are equal" in printed
    printed = train(recipe, tmp_path / "broken", *options, ranks=ranks, kill=psutil.Process.kill)
    assert re.search(rf"Resuming at step [2-5] of {STEPS}, from memory", printed), printed

    def outcome(run):
        last = tmp_path / run / f"checkpoint-{STEPS}"
        log = json.loads((last / "trainer_state.json").read_text())["log_history"]  # which is not rounded
        assert [entry["step"] for entry in log] == list(range(1, STEPS + 1))
        for entry in log:
            entry.pop("num_tokens", None)  # TRL counts from 0 in each process
        return log, load_file(last / "adapter_model.safetensors")

    assert_same(outcome("broken"), outcome("unbroken"))


def test_a_unet_and_its_average_resume_exactly(tmp_path):
    unbroken = train("diffusers_ema.py", tmp_path / "unbroken")
    broken = train("diffusers_ema.py", tmp_path / "broken", kill=psutil.Process.kill)
    assert "starts from Restored" in broken
    assert len(losses(unbroken)) == STEPS and losses(broken) == losses(unbroken)

    def averages(run):
        folders = (tmp_path / run).glob("checkpoints/checkpoint_*")
        weights = "unet_ema/diffusion_pytorch_model.safetensors"
        return {folder.name: load_file(folder / weights) for folder in sorted(folders)}

    assert list(averages("broken")) == ["checkpoint_1", "checkpoint_2"]
    assert_same(averages("broken"), averages("unbroken"))


def test_a_warm_start_resumes_exactly_and_keeps_its_best_save(tmp_path):
    unbroken = train("warm_start.py", tmp_path / "unbroken")
    broken = train("warm_start.py", tmp_path / "broken", kill=psutil.Process.kill)
    assert broken.count("new: ['head.weight', 'head.bias'], missing: []") == 1
    assert "starts from Restored" in broken
    assert len(losses(unbroken)) == STEPS + STEPS // 2 and losses(broken) == losses(unbroken)
    _, best = min((float(loss), int(step)) for step, kind, loss in losses(broken) if kind == "held-out loss")
    kept = {int(path.name.removeprefix("step-")) for path in tmp_path.glob("broken/step-*")}
    assert {step for step in kept if step % 2 == 0} == {best, STEPS}  # an odd one was rescued from memory


@pytest.mark.parametrize("frozen", ["keep", "omit"])
def test_the_evaluator_lasts_through_the_trainers_restart(folder, frozen):
    command = [sys.executable, EXAMPLES / "evaluator.py", folder, f"--steps={STEPS}", "--timeout=120"]
    lines = []

    def kill_once_evaluated(worker):
        worker.suspend()
        lines.append(evaluator.stdout.readline())
        worker.kill()

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as evaluator:
        try:
            assert evaluator.stdout.readline().startswith("following")
            assert "Resuming" in train(
                "lora_trainer.py", folder, f"--frozen={frozen}", kill=kill_once_evaluated
            )
            lines += evaluator.stdout
            assert evaluator.wait() == 0
        finally:
            evaluator.kill()
    found = [re.match(r"step (\d+) from (\w+): held-out loss (.*)", line).groups() for line in lines]
    steps = [int(step) for step, _, _ in found]
    assert steps == sorted(set(steps)) and steps[0] <= KILLED_AT and steps[-1] == STEPS
    assert any(int(step) >= KILLED_AT and source == "memory" for step, source, _ in found)
    assert len({loss for _, _, loss in found}) == len(found)


def test_lora_checkpoints_are_small():
    """The benchmark fails if "omit" takes over 1.4 times stock's bytes, or "keep" over 1.1 bases more."""
    command = [sys.executable, ROOT / "benchmarks/finetuning.py", "size"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("omit")
