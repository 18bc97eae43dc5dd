"""Describes the public surface of the flashckpt that can be imported, and compares two such descriptions.

A description maps the name of each public thing to a dict of facts about it. A release writes its own, and
that file is never edited afterwards:

    PYTHONPATH=agent:client:proto python tests/compatibility/surface.py > tests/data/released-surface.json

The parsers are reached through the entry points, so that this file depends on no private module path.
"""

import argparse
import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import sys
from inspect import Parameter
from pathlib import Path
from unittest import mock

try:
    import tomllib
except ImportError:  # Python 3.10, where pytest brings tomli
    import tomli as tomllib

_MODULES_WITH_ALL = (
    "flashckpt",
    "flashckpt.dcp",
    "flashckpt.compat.bytecheckpoint",
    "flashckpt.compat.dlrover",
    "flashckpt.compat.nvrx",
)
_INTEGRATIONS = {
    "flashckpt.integrations.accelerate": ["Accelerator"],
    "flashckpt.integrations.lightning": ["FlashCheckpoint"],
    "flashckpt.integrations.transformers": ["Trainer", "Seq2SeqTrainer"],
}
_PACKAGES = ("flashckpt", "flashckpt_agent", "flashckpt_proto")
# Any other override of a framework's method has the signature that the framework dictates.
_DOCUMENTED_OVERRIDES = ("__init__", "load_state", "read_metadata", "save_state", "train")
_PUBLIC_DUNDERS = ("__init__", "__enter__", "__exit__")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe(inherited=False):
    """Returns the description. With `inherited`, it also has the members that come from other libraries."""
    surface = {**_python_names(inherited), **_errors(), **_commands(), **_protocol(), **_packaging()}
    return json.loads(json.dumps(surface))  # so that it compares equal to a stored one


def incompatibilities(released, current):
    """Returns a sentence for each thing that a program could use in `released` and cannot in `current`."""
    problems = []
    for name, facts in released.items():
        if name not in current:
            problems.append(f"{name} is gone")
            continue
        for fact, before in facts.items():
            now = current[name].get(fact)
            if fact == "parameters" and now is not None:
                problems += [f"{name}: {problem}" for problem in _signature_changes(before, now)]
            elif not _still_holds(before, now):
                problems.append(f"{name}: {fact} was {before!r} and is {now!r}")
    return problems


def _still_holds(before, now):
    """A list of base classes, flag spellings or the like may grow. Any other fact must stay as it is."""
    if isinstance(before, list) and isinstance(now, list):
        return set(before) <= set(now)
    return before == now


def _signature_changes(before, now):
    """Yields each way in which a call that fitted the old parameters would fail or mean something else."""
    positional = [parameter for parameter in now if parameter["kind"] in _POSITIONAL]
    named = {parameter["name"]: parameter for parameter in now if parameter["kind"] not in _VARIADIC}
    for position, old in enumerate(before):
        name = old["name"]
        if old["kind"] in _VARIADIC:
            if old["kind"] not in [parameter["kind"] for parameter in now]:
                yield f"it no longer takes any number of {name}"
        elif (new := named.pop(name, None)) is None:
            yield f"the parameter {name} is gone"
        elif old["kind"] in _POSITIONAL and positional[position : position + 1] != [new]:
            yield f"{name} is no longer argument {position + 1}"
        elif new["kind"] == "POSITIONAL_ONLY" != old["kind"]:
            yield f"{name} is no longer a keyword"
        elif "default" in old and old["default"] != new.get("default"):
            yield f"the default of {name} was {old['default']} and is {new.get('default', 'gone')}"
    yield from (f"the new parameter {name} is required" for name in named if "default" not in named[name])


def _python_names(inherited):
    modules = {name: importlib.import_module(name).__all__ for name in _MODULES_WITH_ALL} | _INTEGRATIONS
    surface = {}
    for module, names in modules.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            surface[f"{module}.{name}"] = _facts(value)
            if inspect.isclass(value):
                for member, facts in _members(value, inherited).items():
                    surface[f"{module}.{name}.{member}"] = facts
    del surface["flashckpt.SaveHandle.__init__"]  # only the library makes handles
    return surface


def _facts(value):
    if inspect.isclass(value):
        bases = [base for ours in filter(_is_ours, value.__mro__) for base in ours.__bases__]
        return {"bases": [base.__name__ for base in bases if not _is_ours(base) and base is not object]}
    if isinstance(value, enum.Enum):
        return {"value": f"{value.name} = {value.value!r}"}
    if inspect.isroutine(value):
        return _signature(value)
    return {}


def _signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in
        return {}
    return {"parameters": [_parameter(each) for each in parameters if each.name not in ("self", "cls")]}


def _parameter(parameter):
    facts = {"name": parameter.name, "kind": parameter.kind.name}
    if parameter.default is not Parameter.empty:
        default = parameter.default
        is_whole_float = isinstance(default, float) and default.is_integer()  # 600.0 means what 600 does
        facts["default"] = repr(int(default) if is_whole_float else default)
    return facts


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in _PACKAGES


def _members(cls, inherited):
    """Returns the facts about the public methods and attributes of a class, by name."""
    if issubclass(cls, enum.Enum):
        return {name: _facts(member) for name, member in cls.__members__.items()}
    ours = list(filter(_is_ours, cls.__mro__))
    theirs = {name for base in cls.__mro__ if base not in ours for name in _own_names(base)}
    names = {name for base in ours for name in _own_names(base)}
    names = names | theirs if inherited else names - theirs.difference(_DOCUMENTED_OVERRIDES)
    public = sorted(name for name in names if not name.startswith("_") or name in _PUBLIC_DUNDERS)
    members = {name: _facts(getattr(cls, name, None)) for name in public}
    if "__exit__" in members:
        members["__exit__"] = {}  # only the interpreter calls it, so its parameters may have any names
    if issubclass(cls, tuple):  # a named tuple takes its arguments in `__new__`
        members["__init__"] = _signature(cls)
    return members


@functools.cache
def _own_names(cls):
    """Returns the names that a class defines, with its dataclass fields and what it assigns to `self`."""
    names = list(vars(cls))
    if dataclasses.is_dataclass(cls):
        names += [field.name for field in dataclasses.fields(cls)]
    if cls.__module__ != "builtins":
        module = inspect.getsource(sys.modules[cls.__module__])
        for definition in ast.parse(module).body:
            if isinstance(definition, ast.ClassDef) and definition.name == cls.__name__:
                names += [node.attr for node in ast.walk(definition) if _assigns_to_self(node)]
    return names


def _assigns_to_self(node):
    is_assignment = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_assignment and ast.unparse(node.value) == "self"


def _errors():
    """An agent tells a trainer the class of an error by name, so these names are part of the protocol."""
    from flashckpt_proto import errors

    return {
        f"error {error.__name__}": {"bases": [base.__name__ for base in error.__mro__[1:]]}
        for error in vars(errors).values()
        if inspect.isclass(error) and issubclass(error, errors.CheckpointError)
    }


class _Intercepted(BaseException):
    """Stops an entry point when it is about to parse its arguments, and carries the parser."""


def _parser_of(main, arguments, parser_class, parse_method):
    def intercept(parser, *_, **__):
        raise _Intercepted(parser)

    with mock.patch.object(parser_class, parse_method, intercept), mock.patch("sys.argv", ["", *arguments]):
        try:
            main()
        except _Intercepted as stop:
            return stop.args[0]
    raise AssertionError(f"{main} returned without parsing its arguments")


def _commands():
    import typer
    from torch.distributed.run import get_args_parser

    from flashckpt.cli import main
    from flashckpt_agent.__main__ import main as agent_main

    group = typer.main.get_command(_parser_of(main, [], typer.Typer, "__call__"))
    surface = _typer_flags("flashckpt", group)
    for name, command in group.commands.items():
        surface |= _typer_flags(f"flashckpt {name}", command)
    argparse_parse = argparse.ArgumentParser, "parse_known_args"
    surface |= _argparse_flags("flashckpt agent", _parser_of(agent_main, [], *argparse_parse))
    launchers = _argparse_flags("flashckpt run", _parser_of(main, ["run", "train.py"], *argparse_parse))
    torchruns = _argparse_flags("flashckpt run", get_args_parser())  # they vary with the installed torch
    return surface | {name: facts for name, facts in launchers.items() if name not in torchruns}


def _typer_flags(command_name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    surface = {command_name: {"required": sum(each.required for each in command.params)}}
    surface |= {f"{command_name} argument {number}": {} for number, _ in enumerate(arguments, 1)}
    for option in (each for each in command.params if each not in arguments):
        for flag in option.opts:
            # No flag has a default that is false and yet means something, so None and "" count as one.
            facts = {"takes_value": not option.is_flag, "default": option.default or None}
            surface[f"{command_name} {flag}"] = facts
    return surface


def _argparse_flags(command_name, parser):
    return {
        f"{command_name} {flag}": {"takes_value": action.nargs != 0, "default": action.default or None}
        for action in parser._actions
        if action.help is not argparse.SUPPRESS  # dlrover-run's flags, which are only there to be refused
        for flag in action.option_strings
    }


def _protocol():
    """Returns every RPC, field and enum value, with all that decides its bytes on the wire and in files."""
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

    from flashckpt_proto.rpc import agent_pb2, peer_pb2

    surface = {}

    def add_types(scope, messages, enums):
        for each in enums:
            surface.update({f"enum {scope}.{each.name}.{v.name}": {"number": v.number} for v in each.value})
        for message in messages:
            name = f"{scope}.{message.name}"
            surface[f"message {name}"] = {}
            for field in message.field:
                surface[f"field {name}.{field.name}"] = {
                    "number": field.number,
                    "type": field.type_name or FieldDescriptorProto.Type.Name(field.type),
                    "repeated": field.label == field.LABEL_REPEATED,
                    "oneof": message.oneof_decl[field.oneof_index].name
                    if field.HasField("oneof_index")
                    else None,
                }
            add_types(name, message.nested_type, message.enum_type)

    for module in (agent_pb2, peer_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        add_types(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                surface[f"rpc {file.package}.{service.name}.{rpc.name}"] = {
                    "request": rpc.input_type,
                    "reply": rpc.output_type,
                    "streams": rpc.client_streaming or rpc.server_streaming,
                }
    return surface


def _packaging():
    """Returns the installed commands, the extras, and the environment variables that the source names."""
    folders = [Path(importlib.import_module(package).__file__).parent for package in _PACKAGES]
    project = tomllib.loads((folders[0].parents[1] / "pyproject.toml").read_text())["project"]
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    variables = sorted(set(re.findall(r'"(FLASHCKPT_[A-Z_]+)"', source)))
    return {
        **{f"script {name}": {"target": target} for name, target in project["scripts"].items()},
        **{f"extra {name}": {} for name in project["optional-dependencies"]},
        **{f"variable {name}": {} for name in variables},
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe().items())
    print("{", ",\n".join(lines), "}", sep="\n")
