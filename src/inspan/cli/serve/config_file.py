"""`--config`: flags in a YAML file."""

import json
import os
from typing import Any

import yaml

from inspan.cli.parser import Parser
from inspan.core.errors import InspanError, bad_setting

_NULL = "tag:yaml.org,2002:null"
_FORM = "Write a flag and its value on each line, as in `max-model-len: 32k`."


def read_config(path: str, parser: Parser) -> dict[str, Any]:
    """What the same flags would give on the command line."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            loader = yaml.SafeLoader(file.read())
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise bad_setting(f"{path} does not hold flags and values.", _FORM)
        loader.flatten_mapping(root)
        given: dict[str, Any] = {}
        for key, value in root.value:
            try:
                given |= _entry(parser, loader, str(key.value), value)
            except InspanError as error:
                seen = f"{path}, line {key.start_mark.line + 1}: {error.seen}"
                raise InspanError(error.cause, seen, error.fix) from None
        return given
    except OSError as error:
        seen, fix = f"--config {path} cannot be read: {error.strerror}.", "Check the path."
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        seen, fix = f"{path}{line} is not valid YAML: {error.problem}.", _FORM
    except (yaml.YAMLError, RecursionError):
        seen, fix = f"{path} is not YAML text.", "Save it as UTF-8."
    raise bad_setting(seen, fix)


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
