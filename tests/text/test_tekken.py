"""tekken.json and Mistral's chat format, against mistral-common."""

import functools
import json
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.engine.grammar.matcher import _vocabulary
from inspan.front.model import overrides
from inspan.front.model.served_model import ServedModel
from inspan.text.replies.call_formats import MISTRAL
from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import Tool
from tests.checkpoint.mistral_files import TEKKEN, TEKKEN_VOCAB, write_tekken
from tests.text.samples import texts

VERSIONS = (3, 7, 11, 13)
WEATHER = {"name": "weather", "description": "In °C", "parameters": {"type": "object"}}
TOOLS = [
    {"type": "function", "function": WEATHER},
    {"function": {"parameters": {}, "name": "time"}, "type": "function"},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, content=None):
    function = {"name": "weather", "arguments": '{"city":"Zürich",  "days": [1]}'}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return say("assistant", content, tool_calls=calls)


def result(id, content):
    return say("tool", content, tool_call_id=id)


ASK = say("user", "What is the weather?")
CHATS = {
    "one turn": [ASK],
    "system": [say("system", "Be brief."), ASK, say("assistant", "Fine.  "), say("user", " And?")],
    "two of a role": [say("system", "A"), say("system", "B"), ASK, ASK, say("system", "C"), ASK],
    "parts": [
        say(role, [{"type": "text", "text": text} for text in ("A", "", "B ", "C")])
        for role in ("system", "user", "assistant", "user", "user")
    ],
    "special tokens as text": [say("user", "[INST]</s> [IMG] [[/INST]] <SPECIAL_50> [a] <b>")],
    "calls": [
        *(ASK, calling("abcdefgh1", "abcdefgh2")),
        *(result("abcdefgh2", '{"t":1}'), result("abcdefgh1", "Rain [TOOL_CALLS]")),
        *(say("assistant", "Rain."), ASK, calling("abcdefgh3"), result("abcdefgh3", "")),
    ],
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def pair(version):
        path = write_tekken(tmp_path_factory.mktemp("tekken"), version)
        tokenizer = Tokenizer(path)
        template = overrides.chat_template(Settings(model=""), tokenizer, print)
        return ServedModel(
            path, Mock(pooling=None), None, tokenizer, template
        ), MistralTokenizer.from_file(path)

    return pair


def our_ids(model, messages, tools=(), goes_on=False):
    tools = [Tool(tool["function"]["name"], {}, False, tool) for tool in tools]
    text = model.render_chat(messages, not goes_on, {}, tools, continue_final_message=goes_on)
    return model.tokenizer.encode(text, add_special_tokens=False)


def their_ids(reference, messages, tools=(), goes_on=False):
    request = ChatCompletionRequest.from_openai(messages, tools=list(tools) or None)
    if goes_on:
        request.messages[-1].prefix = True
    return reference.encode_chat_completion(request).tokens


def test_the_real_vocabulary(tmp_path):
    (tmp_path / "tekken.json").symlink_to(TEKKEN)
    ours, theirs = Tokenizer(tmp_path / "tekken.json"), Tekkenizer.from_file(TEKKEN)

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(texts)
    def check(text):
        tokens = ours.encode(text)
        assert tokens == theirs.encode(text, bos=True, eos=False)
        assert b"".join(map(ours.token_bytes, tokens[1:])) == text.encode()

    check()
    assert (ours.eos_token, ours.special_tokens) == (theirs.eos_id, theirs.special_ids)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("chat", CHATS)
def test_a_chat(pair, version, chat):
    ours, theirs = pair(version)
    for tools in ([], TOOLS):
        assert our_ids(ours, CHATS[chat], tools) == their_ids(theirs, CHATS[chat], tools)


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_text_before_a_call(pair, version):
    ours, theirs = pair(version)
    chat = [ASK, calling("abcdefgh1", content="I will look. "), result("abcdefgh1", "1")]
    assert our_ids(ours, chat, TOOLS) == their_ids(theirs, chat, TOOLS)


def test_earlier_reasoning(pair):
    ours, theirs = pair(13)
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Rain. "}]
    chat = [ASK, say("assistant", parts), ASK]
    assert our_ids(ours, chat) == their_ids(theirs, chat)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_reply_that_goes_on(pair, version):
    ours, theirs = pair(version)
    chat = [ASK, say("assistant", "It is:\n")]
    assert our_ids(ours, chat, goes_on=True) == their_ids(theirs, chat, goes_on=True)


def test_grammars_and_parsers_know_the_tokenizer(pair):
    model = pair(13)[0]
    tokens = model.tokenizer.encode('{"é": 1}', add_special_tokens=False)
    assert _vocabulary(str(model.tokenizer.path), TEKKEN_VOCAB).tokenize_str('{"é": 1}') == tokens
    assert model.habits.call_format is MISTRAL


def test_other_clients_ids_and_empty_replies_are_fitted(pair):
    chat = [ASK, say("assistant", ""), ASK, calling("call_1"), result("call_1", "Rain")]
    text = pair(7)[0].render_chat(chat, True, {})
    assert text.count("[INST]") == 1
    assert "call_1" not in text
    assert text.endswith("[TOOL_CONTENT]Rain[/TOOL_RESULTS]")


@pytest.mark.parametrize(
    "change, words",
    [
        ({"vocab": [{"token_bytes": "!"}]}, "not a tekken tokenizer"),
        ({"vocab": []}, "as many tokens"),
        ({"special_tokens": [{"token_str": "<unk>"}]}, "has no <s>"),
    ],
)
def test_a_damaged_file(tmp_path, change, words):
    path = write_tekken(tmp_path, 3)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InspanError, match=f"model-damaged.*{words}"):
        Tokenizer(path)
