"""`--config`: flags in a YAML file."""

import json
import os
from typing import Any

import yaml

from inspan.cli.parser import Parser
from inspan.cli.serve.models import is_for_one_model
from inspan.core.errors import InspanError, bad_setting

_NULL = "tag:yaml.org,2002:null"
_FORM = "Write a flag and its value on each line, as in `max-model-len: 32k`."
_MODEL_FORM = "Under `models:`, write `- model: NAME` for each, with its own flags below it."


def read_config(path: str, parser: Parser) -> dict[str, Any]:
    """What the same flags would give on the command line, and `models` with those of each."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            loader = yaml.SafeLoader(file.read())
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise bad_setting(f"{path} does not hold flags and values.", _FORM)
        return _flags(path, parser, loader, root)
    except OSError as error:
        seen, fix = f"--config {path} cannot be read: {error.strerror}.", "Check the path."
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        seen, fix = f"{path}{line} is not valid YAML: {error.problem}.", _FORM
    except (yaml.YAMLError, RecursionError):
        seen, fix = f"{path} is not YAML text.", "Save it as UTF-8."
    raise bad_setting(seen, fix)


def _flags(
    path: str,
    parser: Parser,
    loader: yaml.SafeLoader,
    node: yaml.MappingNode,
    is_model: bool = False,
) -> dict[str, Any]:
    loader.flatten_mapping(node)
    given: dict[str, Any] = {}
    for key, value in node.value:
        if key.value == "models" and not is_model:
            given["models"] = _models(path, parser, loader, value)
            continue
        try:
            found = _entry(parser, loader, str(key.value), value)
        except InspanError as error:
            raise InspanError(
                error.cause, f"{_place(path, key)}: {error.seen}", error.fix
            ) from None
        if is_model and not all(map(is_for_one_model, found)):
            seen = f"{_place(path, key)}: {key.value} is a flag of the whole server."
            raise bad_setting(seen, "Move it out of `models`.")
        given |= found
    return given


def _models(
    path: str, parser: Parser, loader: yaml.SafeLoader, node: yaml.Node
) -> list[dict[str, Any]]:
    if not isinstance(node, yaml.SequenceNode):
        raise bad_setting(f"{_place(path, node)}: `models` is not a list.", _MODEL_FORM)
    models = []
    for item in node.value:
        flags = {}
        if isinstance(item, yaml.MappingNode):
            flags = _flags(path, parser, loader, item, is_model=True)
        elif isinstance(item, yaml.ScalarNode):
            flags = _entry(parser, loader, "model", item)
        if "model" not in flags:
            raise bad_setting(f"{_place(path, item)}: this entry names no model.", _MODEL_FORM)
        models.append(flags)
    return models


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _entry(parser: Parser, loader: yaml.SafeLoader, key: str, node: yaml.Node) -> dict[str, Any]:
    """A plain value is taken as written, or the name `1.10` would become the number 1.1."""
    flag = parser.flag_named(f"--{key.strip().lstrip('-')}")
    if flag in ("--config", "--help"):
        parser.error(f"{flag} works only on the command line")
    if node.tag == _NULL or node.value == []:
        return {}
    if isinstance(node, yaml.ScalarNode):
        words = [f"{flag}={node.value}"]
    elif parser.takes_several(flag) and all(isinstance(n, yaml.ScalarNode) for n in node.value):
        words = [f"{flag}={item.value}" for item in node.value]
    else:
        try:
            words = [f"{flag}={json.dumps(loader.construct_object(node, deep=True))}"]
        except (TypeError, ValueError):
            parser.error(f"{flag} holds something that JSON cannot")
    return vars(parser.parse(words))
