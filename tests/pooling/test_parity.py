"""Each kind of model against transformers, which takes one text at a time."""

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import normalize

from inspan import LLM, InspanError, PoolingParams, RequestError
from tests.pooling.checkpoints import PAIR_TEMPLATE, SIZES, text, write_modules, write_tokenizer

TEXTS = [text(length, seed) for seed, length in enumerate([1, 70, 17, 2, 33, 64, 5])]
QWEN = SIZES | {"num_key_value_heads": 1, "head_dim": 32}


def saved(folder, name, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases and norms start as constants, which would hide a mix-up
            weight += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    return model


def start(folder, **settings):
    """Its steps are smaller than the longest texts."""
    usual = {"dtype": "float32", "num_gpu_blocks_override": 64, "max_num_seqs": 4}
    return LLM(folder, max_num_batched_tokens=32, **usual | settings)


def run(model, encoding):
    ids, types = torch.tensor([[encoding.ids], [encoding.type_ids]])
    return model(ids, **{"token_type_ids": types} if model.config.model_type == "bert" else {})


def assert_matches(results, field, expected, tolerance=1e-4):
    actual = torch.tensor([getattr(result.outputs, field) for result in results])
    torch.testing.assert_close(actual, torch.stack(list(expected)), atol=tolerance, rtol=0)
    assert (actual[1:] - actual[:-1]).abs().max() > 20 * tolerance


@pytest.mark.gpu
def test_bert_with_every_pooling_a_dense_layer_and_a_prompt_that_is_not_pooled(
    tmp_path, monkeypatch
):
    model, tokenizer = saved(tmp_path, "BertModel", **SIZES), write_tokenizer(tmp_path)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    write_modules(
        tmp_path,
        ("Pooling", {"pooling_mode": modes, "include_prompt": False}),
        ("Dense", {"in_features": 6 * 48, "out_features": 20, "bias": True}),
        ("Normalize", None),
        transformer={"max_seq_length": 80},
        prompts={"query": "w3 w4 ", "document": ""},
    )
    dense = torch.nn.Linear(6 * 48, 20).requires_grad_(False)
    weights = {"linear.weight": dense.weight, "linear.bias": dense.bias}
    save_file(weights, tmp_path / "2_Dense/model.safetensors")

    def expected(whole, skipped=0):
        x = run(model, tokenizer.encode(whole)).last_hidden_state[0, skipped:]
        ramp = torch.arange(len(x)) + skipped + 1.0
        means = x.mean(0), x.sum(0) / len(x) ** 0.5, ramp @ x / ramp.sum()
        return normalize(dense(torch.cat([x[0], x.amax(0), *means, x[-1]])).tanh(), dim=0)

    with start(tmp_path) as llm:
        assert_matches(llm.embed(TEXTS), "embedding", map(expected, TEXTS))
        as_queries = llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name="query"))
        queries = [expected(f"w3 w4 {one}", skipped=3) for one in TEXTS]
        assert_matches(as_queries, "embedding", queries)
        cosines = [queries[2] @ expected(one) for one in TEXTS]
        assert_matches(llm.score(TEXTS[2], TEXTS), "score", cosines)
        assert llm.embed([]) == []
        with pytest.raises(RequestError, match="must be text"):
            llm.embed(b"123")
        monkeypatch.setattr("inspan.front.python_api.pooling._PART_INPUTS", 2)
        results = llm.embed(TEXTS)
        assert_matches(results, "embedding", map(expected, TEXTS))
        assert [one.request_id for one in results] == [*"0123456"]
        assert results[6].outputs.array.tolist() == results[6].outputs.embedding
        assert_matches(llm.score(TEXTS[2], TEXTS), "score", cosines)
        with pytest.raises(RequestError, match="input 7 has 92"):
            llm.embed([*TEXTS, text(90), text(91)])
        assert llm._front.open_requests == 0
        with pytest.raises(RequestError, match=r"does not generate text.*LLM\.embed"):
            llm.generate("w1")


@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 1e-4), pytest.param("float16", 1e-2, marks=pytest.mark.gpu)]
)
def test_bert_reranker_cuts_pairs_as_its_tokenizer_does(tmp_path, dtype, tolerance):
    model = saved(tmp_path, "BertForSequenceClassification", **SIZES, num_labels=1)
    tokenizer = write_tokenizer(tmp_path)
    pairs = [(query, document) for query in TEXTS[1:4] for document in TEXTS]
    with start(tmp_path, dtype=dtype) as llm:
        # Where each text alone is too long, that release gives the odd token to the second.
        short = 31 if tokenizers.__version__ == "0.23.2" else 30
        for most, side in (96, "right"), (short, "right"), (29, "left"):
            tokenizer.enable_truncation(most, direction=side)
            cut = {"truncate_prompt_tokens": most, "truncation_side": side}
            results = llm.score(*zip(*pairs, strict=True), tokenization_kwargs=cut)
            encodings = tokenizer.encode_batch(pairs)
            assert [one.prompt_token_ids for one in results] == [one.ids for one in encodings]
            expected = (run(model, one).logits[0, 0].sigmoid() for one in encodings)
            assert_matches(results, "score", expected, tolerance)


def test_xlm_roberta_classifier_and_a_text_whose_result_is_not_a_number(tmp_path):
    model = saved(tmp_path, "XLMRobertaForSequenceClassification", **SIZES, num_labels=3)
    model.roberta.embeddings.word_embeddings.weight[4] = torch.nan
    model.save_pretrained(tmp_path)
    tokenizer = write_tokenizer(tmp_path)
    texts = [*TEXTS, "w1 <pad> w2 <pad>", text(92)]  # the last fills the table of positions
    with start(tmp_path) as llm:
        expected = (run(model, tokenizer.encode(one)).logits[0].softmax(0) for one in texts)
        assert_matches(llm.classify(texts), "probs", expected)
        with pytest.raises(RequestError, match="is 94 tokens, and input 1 has 95"):
            llm.classify(["w1", text(93)])
        with pytest.raises(InspanError, match="nan-logits"):
            llm.classify("yes")


@pytest.mark.gpu
def test_qwen3_embedding_in_chunks_and_from_cached_prefixes(tmp_path):
    model = saved(tmp_path, "Qwen3Model", **QWEN)
    tokenizer = write_tokenizer(tmp_path, single="$A </s>")
    write_modules(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None))
    texts = [*TEXTS, "", text(95), text(32)]
    last = [run(model, tokenizer.encode(one)).last_hidden_state[0, -1] for one in texts]
    with start(tmp_path) as llm:
        assert_matches(llm.embed(texts), "embedding", (normalize(x, dim=0) for x in last))
        short = llm.embed(texts, pooling_params=PoolingParams(dimensions=8))
        assert_matches(short, "embedding", (normalize(x[:8], dim=0) for x in last))


def test_qwen3_reranker_as_a_language_model(tmp_path):
    model = saved(tmp_path, "Qwen3ForCausalLM", **QWEN, tie_word_embeddings=True)
    tokenizer = write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    forward = {"method": "forward", "method_output_name": "logits"}
    write_modules(
        tmp_path,
        ("LogitScore", {"true_token_id": 4, "false_token_id": 5}),
        transformer={"modality_config": {"text": forward, "message": forward | {"format": "flat"}}},
        model_type="CrossEncoder",
        activation_fn="torch.nn.modules.linear.Identity",
        prompts={"query": "w9"},
        default_prompt_name="query",
    )

    def expected(document, instruction="w9"):
        whole = f"w0 {instruction} w0 w5 w6 w0 {document} w1 w2"
        logits = run(model, tokenizer.encode(whole, add_special_tokens=False)).logits[0, -1]
        return logits[4] - logits[5]

    with start(tmp_path) as llm:
        assert_matches(llm.score("w5 w6", TEXTS), "score", map(expected, TEXTS))
        params = PoolingParams(instruction="w8", truncate_prompt_tokens=12)
        cut = (expected(" ".join(one.split()[:4]), "w8") for one in TEXTS)
        assert_matches(llm.score("w5 w6", TEXTS, pooling_params=params), "score", cut)


def test_qwen3_reranker_as_a_classifier(tmp_path):
    model = saved(tmp_path, "Qwen3ForSequenceClassification", **QWEN, num_labels=1, pad_token_id=1)
    tokenizer = write_tokenizer(tmp_path, "$A", "$A $B")
    documents = [*TEXTS, "w1 <pad>"]
    logits = (run(model, tokenizer.encode("w5", one)).logits[0, 0] for one in documents)
    with start(tmp_path) as llm:
        assert_matches(llm.score("w5", documents), "score", (x.sigmoid() for x in logits))
