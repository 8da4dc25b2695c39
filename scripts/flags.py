"""Write docs/flags.md from the tables that `inspan serve` parses its flags with."""

import itertools
from collections.abc import Callable
from pathlib import Path

from inspan.cli.serve.flags import FLAGS
from inspan.core.flags import Flag, flag_name
from inspan.vllm_settings.needless import NEEDLESS, SYNONYMS
from inspan.vllm_settings.rule import Rule, Synonyms
from inspan.vllm_settings.unsupported import UNSUPPORTED
from inspan.vllm_settings.variables import HONOURED_VARIABLES, VARIABLES

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
_VARIABLES = {
    "INSPAN_HOST": "The default for --host.",
    **HONOURED_VARIABLES,
    "HF_TOKEN": "The default for --hf-token. The hub client's other variables work too.",
    "XDG_CACHE_HOME": "Holds `inspan/`: CPU kernels, tuned tiles and the verdicts on transports.",
    "XDG_STATE_HOME": "Holds `inspan/incidents`.",
}
_OPENING = """\
<!-- Made by scripts/flags.py from the flags' declarations and vllm_settings/. Edit those. -->

# Flags

`inspan serve` takes the command line of `vllm serve`. Each flag is one of three kinds.

| Kind | What happens |
|---|---|
| [Honoured](#honoured) | It does what it does in vLLM. |
| [Needless](#needless) | It is accepted, and one line in the log says why it is not needed. |
| [Unsupported](#unsupported) | The server refuses to start, names the flag and exits with 2. |

`LLM(...)` sorts its keyword arguments in the same way. Unlike vLLM, the server listens only on
127.0.0.1 unless told otherwise.

## Spelling

| Form | Example |
|---|---|
| The model alone, or as a flag | `inspan serve NAME`, `inspan serve --model NAME` |
| Dashes or underscores, a space or `=` | `--max-num-seqs 8`, `--max_num_seqs=8` |
| A switch turned off | `--no-enable-prefix-caching`, `--enable-prefix-caching=false` |
| Last words left off, if only one flag fits | `--tensor-parallel 2` |
| Counts of tokens | `32k` is 32,000 and `32K` is 32,768; also `m` and `M` |
| A list, in JSON or with commas | `--allowed-hosts '["a", "b"]'`, `--allowed-hosts a,b` |
| JSON, whole or by key | `--override-generation-config '{"top_k": 5}'`, or `….top_k 5` |

`--config FILE` reads flags from YAML:

```yaml
model: Qwen/Qwen3-0.6B
served-model-name: [qwen, default]
max-model-len: 32k
enable-prefix-caching: false
override-generation-config:
  temperature: 0.6
```"""


def page() -> str:
    parts = [_OPENING, "## Honoured"]
    for title in dict.fromkeys(flag.section for flag in FLAGS.values()):
        rows = [_honoured(name, flag) for name, flag in FLAGS.items() if flag.section == title]
        parts += [f"### {title}", _table("Flag | Meaning", rows)]
    variables = [f"`{name}` | {meaning}" for name, meaning in _VARIABLES.items()]
    parts += [
        "## Needless",
        _table("Flags | Why", _rows(NEEDLESS, lambda rule: rule.flag)),
        "These values of honoured flags are needless too.",
        _table("Values | Why", [_synonyms(same) for same in SYNONYMS]),
        "## Unsupported",
        "Each is accepted when it is off, empty or `none`, or has a value shown in brackets.",
        _table("Flags | Why, and what to do", _rows(UNSUPPORTED, lambda rule: rule.flag)),
        "## Variables",
        "One line in the log names any other `VLLM_*` variable that is set. "
        "[Several machines](several-machines.md#variables) has those of Ray, NCCL and RCCL.",
        _table("Honoured | Meaning", variables),
        _table("Needless | Why", _rows([v for v in VARIABLES if not v.fix], lambda v: v.name)),
        _table("Unsupported | Why", _rows([v for v in VARIABLES if v.fix], lambda v: v.name)),
    ]
    return "\n\n".join(parts) + "\n"


def _honoured(name: str, flag: Flag) -> str:
    short = f", `{flag.short}`" if flag.short else ""
    return f"`{f'{flag_name(name)} {flag.value}'.strip()}`{short} | {flag.help}"


def _synonyms(same: Synonyms) -> str:
    values = ", ".join(f"`{value}`" for value in same.values)
    taken_as = f" Taken as `{same.meaning}`." if same.meaning else ""
    return f"`{flag_name(same.setting)}` {values} | {same.reason}{taken_as}"


def _rows(rules: list[Rule], label: Callable[[Rule], str]) -> list[str]:
    def name(rule: Rule) -> str:
        values = ", ".join(f"`{value}`" for value in rule.neutral if rule.arity != "switch")
        return f"`{label(rule)}` ({values})" if values else f"`{label(rule)}`"

    return [
        f"{', '.join(map(name, group))} | {reason} {fix or ''}".rstrip()
        for (reason, fix), group in itertools.groupby(rules, lambda rule: (rule.reason, rule.fix))
    ]


def _table(heading: str, rows: list[str]) -> str:
    return "\n".join([f"| {heading} |", "|---|---|", *(f"| {row} |" for row in rows)])


if __name__ == "__main__":
    PAGE.write_text(page())
