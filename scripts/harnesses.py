"""Run lm-eval and guidellm, unchanged, against a real server. docs/api.md has the commands.

Takes the virtual environment that holds the two, and fails unless lm-eval scores the server as
it scores its own transformers back end. Nothing but the model is downloaded.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from inspan.checkpoint.locate import fetch_weights
from tests.serving import MODEL, environment, model_folder, serving

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Canada": "Ottawa",
    "Australia": "Canberra",
    "Iceland": "Reykjavík",
    "Türkiye": "Ankara",
    "Nigeria": "Abuja",
    "Brazil": "Brasília",
    "Vietnam": "Hanoi",
    "Morocco": "Rabat",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{city}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "roll": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{city}} is the capital of {{country}}, and its seat of government.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generate": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n", "."], "do_sample": False, "max_gen_toks": 16},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^.* "]}],
    },
}
CONTEXT = 2048
TOLERANCE = 1e-3  # both run in float32, and add up in different orders
TOOL_SECONDS = 1200
REQUESTS, OUTPUT_TOKENS = 12, 16


def main(tools):
    fetch_weights(MODEL, model_folder())
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(MODEL, "--dtype", "float32", "--max-model-len", CONTEXT) as server,
    ):
        folder = Path(scratch)
        write_tasks(folder)
        own = ("hf", f"pretrained={model_folder()},dtype=float32")
        api = f"model={MODEL},tokenizer={model_folder()},base_url={server.url}/v1"
        for name, tasks, flags, back_end in (
            ("plain", TASKS, [], ("local-completions", f"{api}/completions")),
            (
                "chat",
                ["generate"],
                ["--apply_chat_template"],
                ("local-chat-completions", f"{api}/chat/completions"),
            ),
        ):
            flags = ["--tasks", ",".join(tasks), *flags]
            expected = lm_eval(tools, folder, f"{name}-own", *own, flags)
            compare(name, lm_eval(tools, folder, name, *back_end, flags), expected)
        for route in ("/v1/chat/completions", "/v1/completions"):
            guidellm(tools, folder, server.url, route)


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "city": city, "choices": [cities[i - j] for j in range(4)]}
        for i, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "data.json").write_text(json.dumps(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "data.json")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": "city",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def run(tool, folder, *arguments):
    offline = environment(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "datasets"))
    command = [tool, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=offline, capture_output=True, text=True, timeout=TOOL_SECONDS
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"


def lm_eval(tools, folder, name, back_end, settings, flags):
    """Each task's scores, and its answers to every question."""
    flags = [*flags, "--device", "cpu"]
    flags += ["--include_path", folder, "--log_samples", "--output_path", folder / name]
    settings = f"{settings},max_length={CONTEXT}"
    run(tools / "lm_eval", folder, "--model", back_end, "--model_args", settings, *flags)
    (summary,) = (folder / name).rglob("results_*.json")
    found = {}
    for task, scores in json.loads(summary.read_text())["results"].items():
        (samples,) = summary.parent.glob(f"samples_{task}_*.jsonl")
        answers = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        assert len(answers) == len(CAPITALS)
        scores = {k[:-5]: v for k, v in scores.items() if k.endswith(",none") and "stderr" not in k}
        found[task] = scores, answers
    return found


def compare(name, served, expected):
    assert served.keys() == expected.keys()
    for task, (scores, answers) in expected.items():
        our_scores, our_answers = served[task]
        for metric, score in scores.items():
            ours = our_scores[metric]
            print(f"lm-eval {name} {task} {metric}: {ours:.5f} (transformers: {score:.5f})")
            assert math.isclose(ours, score, rel_tol=TOLERANCE)
        assert agree(our_answers, answers), f"{task}:\n{our_answers}\n{answers}"


def agree(ours, theirs):
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    try:
        return abs(float(ours) - float(theirs)) <= TOLERANCE
    except ValueError:
        return ours == theirs


def guidellm(tools, folder, url, route):
    options = {
        "backend": f"kind=openai_http,target={url},request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={model_folder()}",
        "data": f"kind=synthetic_text,prompt_tokens=64,output_tokens={OUTPUT_TOKENS}",
        "profile": "kind=concurrent,streams=4",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "output": f"kind=json,path={folder / 'guidellm.json'}",
    }
    run(tools / "guidellm", folder, "run", *(f"--{k}={v}" for k, v in options.items()))
    (benchmark,) = json.loads((folder / "guidellm.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    lengths = benchmark["metrics"]["output_token_count"]["successful"]
    print(f"guidellm {route}: {totals}, each of {lengths['mean']:g} tokens")
    assert (totals["successful"], totals["errored"]) == (REQUESTS, 0)
    assert lengths["min"] == lengths["max"] == OUTPUT_TOKENS


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve() / "bin")
