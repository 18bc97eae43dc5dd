"""Trains Megatron-Core's GPT with the distributed optimizer, saves every step, and resumes in any layout.

flashckpt run --nproc-per-node 2 --max-restarts 1 examples/megatron_gpt.py /tmp/gpt --tp 2 --crash-at 6
flashckpt run --nproc-per-node 2 examples/megatron_gpt.py /tmp/gpt --pp 2 --steps 12
"""

import os

import cpu_shims.megatron  # noqa: F401
import crash_option
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import flashckpt
from flashckpt.integrations import megatron as dist_checkpointing  # in place of megatron.core's

LENGTH = 16


class Job:
    """A GPT and its optimizer. Other keywords go to `TransformerConfig`."""

    def __init__(
        self, tp=1, pp=1, ep=1, *, distributed=True, sharding="fully_reshardable", vocabulary=256, **model
    ):
        parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
        torch.manual_seed(0)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.sharding = sharding
        config = TransformerConfig(
            **{"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, **model},
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            expert_model_parallel_size=ep,
            pipeline_dtype=torch.float32,
            use_cpu_initialization=True,
            hidden_dropout=0,
            attention_dropout=0,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            finalize_model_grads_func=finalize_model_grads,
        )
        self.gpt = GPTModel(
            config,
            gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts),
            vocabulary,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
        ).to("cuda" if torch.cuda.is_available() else "cpu")
        options = {"use_distributed_optimizer": distributed}
        self.model = DistributedDataParallel(config, DistributedDataParallelConfig(**options), self.gpt)
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=1e-2, clip_grad=0, **options), [self.model]
        )

    def train_step(self, step):
        """Returns the loss on the pipeline's last stage, and None on the others."""
        tokens = torch.randint(128, (2, LENGTH + 1), generator=torch.Generator().manual_seed(step)).cuda()
        positions, mask = torch.arange(LENGTH).expand(2, -1), torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()

        def forward(_, model):
            losses = model(tokens[:, :-1], positions.cuda(), mask.cuda(), labels=tokens[:, 1:])
            return losses, lambda losses: (losses.mean(), losses.mean().item())

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=[self.model],
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=2,
        )
        self.optimizer.step()
        return losses[0] if losses else None

    def sharded_state(self, step=0, *, is_loading=False):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": self.sharding, "dp_cp_group": group}
        metadata["chained_optim_avoid_prefix"] = True
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        optimizer = self.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
        return {**state, "optimizer": optimizer, "iteration": step}

    def resume(self, load):
        """Takes on what `load(sharded_state)` returns, and returns its step."""
        self.train_step(0)  # with torch's Adam, Megatron can describe only an optimizer that has stepped
        with torch.no_grad():
            state = load(self.sharded_state(is_loading=True))
            self.gpt.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        for optimizer in self.optimizer.chained_optimizers:  # Megatron gives all parameters one `step` tensor
            for moments in optimizer.optimizer.state.values():
                moments["step"] = moments["step"].clone()
        return state["iteration"]


def main():
    parser = crash_option.parser(__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    job, done = Job(arguments.tp, arguments.pp), 0
    dist_checkpointing.configure(keep_last=2)
    if folder := dist_checkpointing.latest(arguments.folder):
        done = job.resume(lambda state: dist_checkpointing.load(state, folder))
        crash_option.say(f"resumed step {done} from {dist_checkpointing.last_restored().source}")
    for step in range(done + 1, arguments.steps + 1):
        crash_option.crash_if_asked(arguments, step)
        crash_option.say(f"step {step} loss {job.train_step(step)!r}")
        storage = flashckpt.MEMORY if step % arguments.disk_every else flashckpt.DISK
        dist_checkpointing.save(
            job.sharded_state(step), f"{arguments.folder}/iter_{step:07d}", storage=storage
        )
    dist_checkpointing.close()


if __name__ == "__main__":
    main()
