"""From vLLM's flags to a `Speculation`, and outputs that hold several tokens."""

import json
import shlex
from pathlib import Path

import pytest

from inspan import InspanError
from inspan.checkpoint.config import Config
from inspan.cli import serve
from inspan.cli.parser import Parser
from inspan.core.model.speculation import Lookup, Mtp, Speculation
from inspan.core.protocol.request import Output, Request, Sampling, TokenLogprobs
from inspan.families import read_spec
from inspan.front.model.speculation import choose_speculation, describe_speculation
from inspan.front.requests.completion import Generation
from inspan.front.requests.params import SamplingParams
from inspan.front.requests.prompts import Job
from inspan.text.tokenizer import Tokenizer
from tests.scripted_model import write_tokenizer

SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes"
SYNTHETIC = "-sc.rejection_sample_method synthetic -sc.synthetic_acceptance_length"
PLAIN, HEADED = "qwen3-0.6b", "qwen3.5-27b"


def choose(shape, flags):
    serve.add_arguments(parser := Parser())
    settings, _ = serve.configure(serve.read_flags(parser.parse(shlex.split(f"m {flags}"))))
    speculation = choose_speculation(
        settings, read_spec(Config.of_model(SHAPES / shape)), None, print
    )
    return speculation, describe_speculation(settings, speculation)


@pytest.mark.parametrize(
    ("shape", "flags", "expected", "said"),
    [
        (PLAIN, "", Speculation(7, False, Lookup()), "up to 7 drafts a step, from lookups."),
        (HEADED, "", Speculation(4, False, Lookup(8), Mtp()), "the MTP head and lookups"),
        (HEADED, "--no-speculation --spec-tokens 2", Speculation(), "config is not used"),
        (HEADED, "-pp 2", Speculation(), "off, because of --pipeline-parallel-size"),
        (HEADED, "--spec-tokens 2", Speculation(2, True, Lookup(8), Mtp()), ": 2 drafts"),
        (
            HEADED,
            """-sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 3}'""",
            Speculation(3, True, None, Mtp()),
            "from the MTP head.",
        ),
        (
            HEADED,
            "--speculative-config.method ngram_gpu -sc.prompt-lookup-max 3",
            Speculation(7, False, Lookup(3, 3)),
            "from lookups.",
        ),
        (
            PLAIN,
            "--speculative-model [ngram] --num-speculative-tokens 5 -sc.prompt_lookup_min 20",
            Speculation(5, True, Lookup(20, 20)),
            ": 5 drafts",
        ),
        (PLAIN, "--spec-method suffix --spec-tokens 32", Speculation(31, False, Lookup()), "31"),
        (
            HEADED,
            f"--load-format dummy --spec-method mtp --spec-tokens 3 {SYNTHETIC} 3.0",
            Speculation(3, True, None, Mtp(), fixed_kept=2),
            "fixed at 3 tokens a step",
        ),
    ],
)
def test_flags_choose_the_drafts(shape, flags, expected, said):
    speculation, line = choose(shape, flags)
    assert speculation == expected
    assert said in line


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-sc.num_speculative_token 3", "Did you mean num_speculative_tokens?"),
        ("--spec-method egale3", "Use one of: mtp"),
        ("--spec-tokens 0", "num_speculative_tokens"),
        ("--spec-tokens 2 -sc.num_speculative_tokens 3", "another flag has 3"),
        ("--spec-method mtp", "has no head"),
        ("--spec-method ngram --spec-model other", "drafts with no other model"),
        ("-sc.prompt_lookup_min 5 -sc.prompt_lookup_max 4", "prompt_lookup_min is 5"),
        (f"{SYNTHETIC} 3", "--load-format dummy"),
        (f"--load-format dummy {SYNTHETIC} 2.5", "a whole"),
        (f"--load-format dummy --spec-tokens 3 {SYNTHETIC} 5", "from 1 to 4"),
        ("--load-format dummy -sc.synthetic_acceptance_length 2", "Give both"),
    ],
)
def test_a_config_that_cannot_work_is_refused(flags, reason):
    with pytest.raises(InspanError) as raised:
        choose(PLAIN, flags)
    assert reason in str(raised.value)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"draft_tensor_parallel_size": 1}, "draft_tensor_parallel_size"),
        ({"rejection_sample_method": "block"}, "block is not needed"),
        ({"method": "medusa", "model": "other"}, "no medusa drafter"),
    ],
)
def test_what_has_no_effect_is_named(config, said, caplog):
    assert choose(PLAIN, f"-sc '{json.dumps(config)}'")[0] == choose(PLAIN, "")[0]
    assert said in caplog.text


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("stop", [None, "é", "o w", "d!"])
@pytest.mark.parametrize("ending", ["stop", "length"])
def test_several_tokens_at_once_give_what_single_ones_do(tmp_path, stop, ending, keeps):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode("héllo world!", False)
    scores = [TokenLogprobs(-index, 1, [], []) for index in range(len(tokens))]
    params = SamplingParams(stop=stop, include_stop_str_in_output=keeps, stop_token_ids=tokens[-1:])

    def taken(size):
        generation = Generation(streams=False)
        generation.add([Request(0, [1], 99, Sampling(logprobs=0))], Job(params), tokenizer)
        (completion,) = generation.completions
        for at in range(0, len(tokens), size):
            part, reason = slice(at, at + size), ending if at + size >= len(tokens) else None
            if not completion.finish_reason:
                completion.absorb(Output(0, tokens[part], 0, scores[part], reason))
        return completion.take_delta()

    single = taken(1)
    assert len(single.tokens) == len(single.logprobs) == {"é": 3, "o w": 8}.get(stop, 13)
    assert taken(2) == taken(5) == taken(13) == single
