"""Checks the Checkpointer's arguments that the agent acts on, and makes the run's policy of them."""

import os

from flashckpt import options
from flashckpt_proto.errors import UsageError
from flashckpt_proto.rpc import agent_pb2 as pb


def run_policy(
    location: str,
    *,
    keep_last: int | None,
    keep_every: int | None,
    keep_best: int | None,
    best_metric: str | None,
    best_mode: str,
    rescue: bool,
    timeout: float,
) -> pb.Run:
    """Returns the policy, or raises UsageError. The caller has checked `best_mode` and `timeout`."""
    if location != location.encode(errors="replace").decode():
        raise UsageError(f"The folder's name {location!a} is not valid UTF-8. Rename it.")
    policy = pb.Run(
        directory=location,
        keep_last=0 if keep_last is None else options.whole_number("keep_last", keep_last, 1),
        keep_every=0 if keep_every is None else options.whole_number("keep_every", keep_every, 1),
        rescue=options.switch("rescue", rescue),
        timeout=timeout,
        job=os.environ.get("FLASHCKPT_JOB", ""),
    )
    if (keep_best is None) != (best_metric is None):
        raise UsageError('keep_best and best_metric go together, as in keep_best=1, best_metric="eval_loss".')
    if keep_best is not None:
        policy.keep_best = options.whole_number("keep_best", keep_best, 1)
        policy.best_metric = options.metric_name("best_metric", best_metric)
        policy.best_is_highest = best_mode == "max"
    return policy
