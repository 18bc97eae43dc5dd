"""Reads the step out of a name that a script or another tool chose, such as `epoch=1-step=500.ckpt`.

Such names hold other numbers too: losses, dates, seeds, learning rates, `v2` and `fp16`. So a number counts
by its label, and by its position only in a name that has no label.
"""

import re

_STEP = r"(?:step|iter|iteration|update)"
_CHECKPOINT = r"(?:checkpoint|ckpt|chkpt)"
_ANY_LABEL = rf"(?:{_STEP}|{_CHECKPOINT}|epoch)"
_JOIN = r"[-_=.]?"
_NUMBER = r"(?<![0-9])(?P<number>[0-9]{1,18})(?![0-9])(?P<thousands>k(?![a-z]))?"
_WHOLE_NUMBER = rf"{_NUMBER}(?![a-z])"  # so not the 7 of `7b`
_DATE = r"20[0-9]{2}[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:0[1-9]|[12][0-9]|3[01])"
_TIME = r"[-_t]?[0-2][0-9](?:[-_:]?[0-5][0-9]){1,2}"
_TIMESTAMP = rf"(?<![0-9]){_DATE}(?:{_TIME})?(?![0-9])"
# A setting's value tells one job from another, and stays the same from save to save.
_SETTING = r"(?<![a-z])(?:lr|wd|bs|batch_?size|seed|fold|trial|job|jobid|job_id|run|exp)[-_=]?[0-9]+"
_OTHER_LABEL = r"(?<![a-z])(?:v|version|rank|shard|part|tp|pp|dp|loss|acc|score|reward|top)[-_=]?[0-9]+"

_LIMIT = re.compile(rf"(?:max|warmup|accum)[-_]?{_ANY_LABEL}s?{_JOIN}[0-9]+")
_OTHER_NUMBERS = re.compile(rf"{_TIMESTAMP}|[0-9]+(?:\.[0-9]+)?e-[0-9]+|[0-9]+(?:\.[0-9]+)+|[0-9]+-of-[0-9]+")
_OTHER_LABELS = re.compile(f"{_SETTING}|{_OTHER_LABEL}")
# In each list the most trusted pattern comes first.
_STEP_PATTERNS = [
    re.compile(rf"{_STEP}{_JOIN}{_NUMBER}"),
    re.compile(rf"{_STEP}s{_JOIN}{_NUMBER}"),
    re.compile(rf"(?<![a-z])(?:it|ba){_WHOLE_NUMBER}"),  # `ep1-ba500`
]
_COUNTER_PATTERNS = [
    re.compile(rf"(?<![a-z]){_NUMBER}[-_]?{_STEP}s"),
    re.compile(rf"{_CHECKPOINT}s?{_JOIN}{_WHOLE_NUMBER}"),
    re.compile(rf"epochs?{_JOIN}{_WHOLE_NUMBER}"),
    re.compile(rf"(?:(?<![a-z])|model|save|state|snapshot|weights){_WHOLE_NUMBER}"),
]
_SAVE_WORD = re.compile(r"(?<![a-z])(?:last|latest|best|final|checkpoints|ckpts)(?![a-z])")


def step_in(name: str) -> int | None:
    """Returns the step that a save's name tells, or None if it tells none.

    A number with the label `step` or `iter` wins. Next come `checkpoint`, then `epoch`, then a number that
    stands alone, as in `model_500.pt`. Of `global_step_5/actor`, only the first folder is read.
    """
    text = _first_folder(name)
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    text = _LIMIT.sub("#", text)
    step = _last_match(_STEP_PATTERNS, text)
    if step is not None:
        return step
    return _last_match(_COUNTER_PATTERNS, _OTHER_LABELS.sub("#", _OTHER_NUMBERS.sub("#", text)))


def is_numbered(name: str) -> bool:
    """Returns whether this names one save of a series, as `500`, `ckpt-500-ema` and `step_5/actor` do.

    The saves of a series share a run, and two jobs that share a run oust each other. So a name that may as
    well be a job's, such as `model_2` or `bert_epoch3_lr1e-4`, does not count.
    """
    text = _LIMIT.sub("#", _first_folder(name))
    if re.fullmatch(r"[0-9]+", text) or re.search(rf"step{_JOIN}[0-9]|{_ANY_LABEL}{_JOIN}[0-9]+$", text):
        return True
    has_setting = re.search(_SETTING, text) is not None
    if re.search(rf"{_ANY_LABEL}s{_JOIN}[0-9]+$", text):  # in `lr1e-4_epochs3` it is the job's length
        return not has_setting
    labelled = re.search(rf"{_ANY_LABEL}{_JOIN}{_WHOLE_NUMBER}", _OTHER_NUMBERS.sub("#", text))
    return labelled is not None and (labelled.start() == 0 or not has_setting)


def names_whole_save(name: str) -> bool:
    """Returns whether a name has `last`, `latest`, `best`, `final` or `checkpoints`, which no part has."""
    return _SAVE_WORD.search(name.lower()) is not None


def is_part_of_save(parent: str, name: str) -> bool:
    """Returns whether `parent/name` is a part of a numbered save, as `500/model` and `step_5/actor` are.

    In `1001/last` and `20260115/model`, the number is a job's and not a step.
    """
    if names_whole_save(name) or re.fullmatch(_TIMESTAMP, parent):
        return False
    return is_numbered(parent) and not is_numbered(name)


def _first_folder(name: str) -> str:
    return name.partition("/")[0].lower()


def _last_match(patterns: list[re.Pattern[str]], text: str) -> int | None:
    """Returns the last number that the first pattern with any match finds."""
    for pattern in patterns:
        if matches := list(pattern.finditer(text)):
            number = int(matches[-1]["number"])
            return number * 1000 if matches[-1]["thousands"] and number < 10**15 else number
    return None
