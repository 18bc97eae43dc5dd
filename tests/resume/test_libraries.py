"""Wherever `torch.save` resumes a library's models or optimizers exactly, so does flashckpt.

The long tests print their counts: run them with `pytest -m long -s tests/resume/test_libraries.py`.
"""

import io
import sys
import traceback
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from flashckpt import CheckpointWarning, UnsupportedValueError
from resume.stock import (
    LIBRARIES,
    assert_resumes_like_stock,
    fresh,
    mlp,
    run,
    step,
    trained_by,
    with_libraries,
)


def resumes_with_stock(make, train):
    try:
        run(live := fresh(make, 1), range(4), train)
        torch.save({key: part.state_dict() for key, part in live.items()}, file := io.BytesIO())
        expected, state = run(live, range(4, 8), train), fresh(make, 2)
        for key, saved in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
            state[key].load_state_dict(saved)
        return run(state, range(4, 8), train) == expected
    except Exception:  # it does not run in this setting, or torch cannot save it
        return False


def compare_all(folder, library, cases):
    """`cases` maps a name to the functions that make a state and train it."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", CheckpointWarning)
    torch.compiler.set_stance("force_eager")
    exact = {name: case for name, case in cases.items() if resumes_with_stock(*case)}
    pickled, failed = [], {}
    for name, case in exact.items():
        try:
            try:
                assert_resumes_like_stock(folder, *case)
            except UnsupportedValueError as error:
                assert "Cannot save" in str(error) and "allow_pickle=True" in str(error)
                pickled.append(name)
                assert_resumes_like_stock(folder, *case, allow_pickle=True)
        except Exception:
            failed[name] = traceback.format_exc(limit=-3)
    ours = len(exact) - len(failed)
    print(f"{library}: torch.save resumes {len(exact)} of {len(cases)}, and flashckpt {ours} of those.")
    print(f"These need allow_pickle=True, which the first save says: {pickled}")
    assert exact and not failed, "\n".join(f"{name}: {text}" for name, text in failed.items())
    return len(exact)


def with_optimizer(build, width=8):
    model = mlp(width)
    optimizer = build(model)
    getattr(optimizer, "train", lambda: None)()  # a schedule-free one needs it
    return {"model": model, "optimizer": optimizer}


def pytorch_optimizers(names):
    import pytorch_optimizer as library

    def case(name):
        return partial(with_optimizer, lambda model: library.create_optimizer(model, name, lr=0.01)), step

    return {name: case(name) for name in names or library.get_supported_optimizers()}


def test_madgrad_and_soap_resume(folder):
    def job(_):
        import madgrad

        cases = pytorch_optimizers(["soap"])
        cases["madgrad"] = lambda: trained_by(mlp(), madgrad.MADGRAD), step
        return compare_all(folder, "MADGRAD and SOAP", cases)

    assert with_libraries(1, job, group=False) == [2]


@pytest.mark.long
def test_pytorch_optimizer(folder):
    with_libraries(
        1, lambda _: compare_all(folder, "pytorch_optimizer", pytorch_optimizers(None)), group=False
    )


@pytest.mark.long
def test_the_optimizers_of_torchao_and_bitsandbytes(folder):
    def job(_):
        import bitsandbytes.optim
        import torchao.optim

        def make(kind):
            return trained_by(mlp(2048), kind, lr=0.01, **{"momentum": 0.9} if "SGD" in kind.__name__ else {})

        for library in (torchao.optim, bitsandbytes.optim):
            kinds = [kind for kind in vars(library).values() if isinstance(kind, type)]
            kinds = [kind for kind in kinds if issubclass(kind, torch.optim.Optimizer)]
            compare_all(
                folder, library.__name__, {kind.__name__: (partial(make, kind), step) for kind in kinds}
            )

    with_libraries(1, job, group=False)


@pytest.mark.long
def test_peft(folder):
    def job(_):
        import peft

        def make(kind, **options):
            model = nn.Sequential(nn.Linear(6, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 3))
            return trained_by(peft.get_peft_model(model, kind(target_modules=["1", "2"], **options)))

        cases = {name.value: partial(make, kind) for name, kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
        cases["DoRA"] = partial(make, peft.LoraConfig, use_dora=True)
        cases["AdaLoRA"] = partial(make, peft.AdaLoraConfig, total_step=10)
        compare_all(folder, "peft", {name: (make, step) for name, make in cases.items()})

    with_libraries(1, job, group=False)


@pytest.mark.long
def test_torchmetrics(folder):
    def job(_):
        import torchmetrics
        from torchmetrics import classification, regression

        def make(kind):
            metric = kind()
            metric.persistent(True)
            return {"metric": metric}

        def update(state):
            metric, scores, name = state["metric"], torch.rand(8), type(state["metric"]).__module__
            targets = torch.randint(2, (8,)) if "classification" in name else torch.rand(8)
            metric.update(*[scores, targets][: 1 if "aggregation" in name else 2])
            return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, metric.compute())

        kinds = {name: getattr(classification, name) for name in classification.__all__ if "Binary" in name}
        kinds |= {name: getattr(regression, name) for name in regression.__all__}
        kinds |= {name: getattr(torchmetrics, name) for name in ("CatMetric", "MaxMetric", "MeanMetric")}
        compare_all(
            folder, "torchmetrics", {name: (partial(make, kind), update) for name, kind in kinds.items()}
        )

    with_libraries(1, job, group=False)


TIMM_MODELS = """test_byobnet test_convnext test_efficientnet test_efficientnet_evos test_mambaout test_nfnet
    test_resnet test_vit test_vit3 mobilenetv3_small_050 mobilevit_xxs xcit_nano_12_p16_224 repghostnet_050"""


@pytest.mark.long
def test_timm(folder):
    def job(_):
        sys.path.append(str(LIBRARIES.with_name(".venv-timm")))
        if (
            not torch.version.cuda
        ):  # PyPI's torchvision cannot load its operators, and timm needs none of them
            for name in ("nms", "qnms"):
                torch.library.define(
                    f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor"
                )
        import timm
        from timm.optim import create_optimizer_v2, list_optimizers
        from timm.scheduler import CosineLRScheduler
        from timm.utils import ModelEmaV3

        def make(name):
            state = trained_by(timm.create_model(name, num_classes=3).to(memory_format=torch.channels_last))
            return {
                **state,
                "ema": ModelEmaV3(state["model"]),
                "scheduler": CosineLRScheduler(state["optimizer"], 9),
            }

        def train(state):
            images = torch.randn(2, *state["model"].pretrained_cfg["input_size"])
            state["optimizer"].zero_grad()
            state["model"](images).square().mean().backward()
            state["optimizer"].step()
            state["ema"].update(state["model"])
            return state["ema"](images).tolist()

        compare_all(
            folder, "timm's models", {name: (partial(make, name), train) for name in TIMM_MODELS.split()}
        )
        builders = {
            name: partial(create_optimizer_v2, opt=name, lr=0.01)
            for name in [*list_optimizers(), "lookahead_adam"]
        }
        compare_all(
            folder,
            "timm's optimizers",
            {name: (partial(with_optimizer, build), step) for name, build in builders.items()},
        )

    with_libraries(1, job, group=False)
