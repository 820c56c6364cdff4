"""Describes the public interface as JSON. Each release's `interface.json` is this description of it."""

import argparse
import importlib
import inspect

import robust_tpu
from robust_tpu import cli


def parameters(function):
    """Each parameter's name, kind and default. A default that has no stable text counts only as present."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        plain = isinstance(parameter.default, (type(None), int, float, str))
        default = "required" if parameter.default is parameter.empty else [parameter.default] if plain else "optional"
        listed.append([parameter.name, parameter.kind.name, default])
    return listed


def members(name, thing):
    """The parameters of a function, or of a class and of each public method that the package gives it."""
    if not inspect.isclass(thing):
        return {name: parameters(thing)}
    found = {}
    for parent in reversed(thing.__mro__):
        for key, value in vars(parent).items() if parent.__module__.startswith("robust_tpu") else ():
            if inspect.isfunction(value) and (key in ("__init__", "__enter__") or not key.startswith("_")):
                found[f"{name}.{key}"] = parameters(value)
            elif isinstance(value, (classmethod, staticmethod)) and not key.startswith("_"):
                found[f"{name}.{key}"] = parameters(getattr(thing, key))
            elif isinstance(value, property) and not key.startswith("_"):
                found[f"{name}.{key}"] = []
    return found


def signatures(names):
    return {key: value for name in names for key, value in members(name, getattr(robust_tpu, name)).items()}


def flags():
    """By subcommand and flag: whether it takes a value, whether it is required, its default and its choices."""
    found = {}
    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"robust_tpu.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings:
                found[f"{command} {flag}"] = [
                    action.nargs != 0,
                    action.required,
                    action.default,
                    list(action.choices or ()),
                ]
    return found
