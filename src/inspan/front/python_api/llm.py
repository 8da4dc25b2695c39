"""The engine as a Python object."""

import dataclasses
import os
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from inspan.core.errors import Cause, InspanError, RequestError
from inspan.core.model.lora import Adapter
from inspan.core.settings import checked_settings
from inspan.front.display import tell
from inspan.front.model import overrides
from inspan.front.python_api import inputs
from inspan.front.python_api.background import BackgroundFront
from inspan.front.python_api.lora import GivenLoras, RecentAdapters, one_for_each
from inspan.front.python_api.pooling import PoolingMethods
from inspan.front.python_api.results import (
    RequestOutput,
    completion_output,
    prompt_logprobs,
    request_metrics,
)
from inspan.front.python_api.tokenizer import as_transformers
from inspan.front.requests.admission import MODELS_DEFAULTS, CheckedJob
from inspan.front.requests.params import Form, SamplingParams
from inspan.front.requests.prompts import Job, Priority, Prompt
from inspan.text.content import Part, images_in, plain_content
from inspan.text.conversation import image_parts, plain_messages
from inspan.text.tools import chat_tools
from inspan.vllm_settings import RULES, honoured_part
from inspan.vllm_settings.rule import needless, unsupported

GivenPrompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
_SERVER_FLAGS = [
    *needless("served-model-name=... reasoning-parser=", "Only the HTTP server uses it."),
    *needless("max-num-queued-reqs=", "LLM turns no prompt away."),
    *unsupported("hf-token=true", "LLM takes no token.", "Set HF_TOKEN."),
]
_WAKE_TAGS = ("weights", "kv_cache", "scheduling")
_KEYWORD_RULES = RULES | {rule.name: rule for rule in _SERVER_FLAGS}


class _Tokenized(NamedTuple):
    text: str | None
    prompt: Prompt
    cache_salt: str = ""


class LLM(PoolingMethods):
    """Loads a model in processes of its own. `settings` are the flags of `inspan serve`.

    The processes end with `shutdown`, with a `with` block, or when the object is dropped.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        given = {name: _plain(value) for name, value in {"model": model, **settings}.items()}
        will_sleep = bool(given.pop("enable_sleep_mode", False))
        honoured = {"model": model} | honoured_part(given, _KEYWORD_RULES)
        # A script has no stream that a pause would break, and wants all of the device.
        wants_spare = honoured.setdefault("spare_worker", False)
        honoured.setdefault("keeper", wants_spare or will_sleep)
        self._background = BackgroundFront(checked_settings(honoured, _KEYWORD_RULES))
        self._front = self._background.front
        self._cache_epoch = ""
        self._tokenizer: Any = None
        self._adapters = RecentAdapters(self._front.model.adapters)
        self._close = weakref.finalize(self, self._background.close)

    def generate(
        self,
        prompts: GivenPrompt | Sequence[GivenPrompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: GivenLoras = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """A prompt is text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`.

        Beside `prompt`, `"multi_modal_data": {"image": images}` fills the text's placeholders.
        """
        batch: Any = [prompts] if _is_one_prompt(prompts) else prompts
        inputs.require_no_processor_kwargs(mm_processor_kwargs)
        adds_special = inputs.adds_special_tokens(tokenization_kwargs, usually=True)
        tokenized = [self._tokenize(prompt, adds_special) for prompt in batch]
        return self._run(tokenized, sampling_params, use_tqdm, lora_request, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: GivenLoras = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",  # the template's own is found by trying
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list."""
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list)
        inputs.require_no_processor_kwargs(mm_processor_kwargs)
        adds_special = inputs.adds_special_tokens(tokenization_kwargs, usually=False)
        model, prompts = self._front.model, []
        if chat_template:
            asked = msgspec.structs.replace(self._front.settings, chat_template=chat_template)
            template = overrides.chat_template(asked, model.require_tokenizer("messages"), tell)
            model = dataclasses.replace(model, chat_template=template)
        for conversation in map(plain_messages, messages if is_batch else [messages]):
            images = self._loaded(image_parts(conversation))
            text = model.render_chat(
                conversation,
                add_generation_prompt,
                chat_template_kwargs or {},
                chat_tools(tools or ()),
                continue_final_message,
            )
            prompts.append(self._encode(text, adds_special, images))
        return self._run(prompts, sampling_params, use_tqdm, lora_request)

    def get_tokenizer(self) -> Any:
        """One of transformers. Changing it changes nothing in the engine."""
        if self._tokenizer is None:
            self._tokenizer = as_transformers(self._front.model, self._front.capacity.max_model_len)
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        own = self._front.model.defaults
        defaults = {name: getattr(own, name) for name in MODELS_DEFAULTS}
        return SamplingParams(
            **defaults, max_tokens=own.max_new_tokens or SamplingParams().max_tokens
        )

    def reset_prefix_cache(self) -> bool:
        """No later prompt finds what an earlier one has cached."""
        self._cache_epoch = uuid.uuid4().hex
        return True

    def sleep(self, level: int = 1) -> None:
        """Free the devices until `wake_up`. At level 1 the weights may wait in host memory."""
        if level not in (1, 2):
            raise RequestError(f"`level` is 1 or 2, not {level!r}.", "level")

        async def sleep_if_idle() -> None:
            if self._front.open_requests:
                seen = "Another thread's prompts are running."
                raise InspanError(Cause.NOT_READY, seen, "Wait for them before `sleep`.")
            await self._front.sleep(level)

        self._background.move(sleep_if_idle)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Any of vLLM's `tags` wakes all of the model. After a fault it is still asleep."""
        if not set(tags or ()) <= set(_WAKE_TAGS):
            raise RequestError(
                f"`tags` is a list of {', '.join(_WAKE_TAGS)}, not {tags!r}.", "tags"
            )
        self._background.move(self._front.wake)

    def shutdown(self) -> None:
        self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _tokenize(self, prompt: Any, add_special_tokens: bool) -> _Tokenized:
        match inputs.without_empty_keys(prompt) if isinstance(prompt, Mapping) else prompt:
            case str(text):
                return self._encode(text, add_special_tokens, [])
            case {"cache_salt": str(salt), **rest}:
                return self._tokenize(rest, add_special_tokens)._replace(cache_salt=salt)
            case {"prompt_token_ids": tokens, **rest} if set(rest) <= {"prompt"}:
                return _Tokenized(prompt.get("prompt"), Prompt(tokens))
            case {"prompt": text, **rest} if not rest:
                return self._tokenize(text, add_special_tokens)
            case {"prompt": str(text), "multi_modal_data": data, **rest} if not rest:
                return self._encode(text, add_special_tokens, self._loaded(_image_parts(data)))
            case Mapping():
                raise RequestError(
                    "A prompt takes `prompt_token_ids`, or `prompt` and perhaps "
                    f"`multi_modal_data`, not {list(prompt)}.",
                    "prompt",
                )
        return _Tokenized(None, Prompt(prompt))

    def _loaded(self, images: list[Part]) -> list[Part]:
        if images:
            self._background.run(self._front.admission.load_pictures([images]))
        return images

    def _encode(self, text: str, add_special_tokens: bool, images: list[Part]) -> _Tokenized:
        return _Tokenized(text, self._front.admission.encode(text, add_special_tokens, images))

    def _run(
        self,
        prompts: list[_Tokenized],
        given: Params,
        show: bool,
        loras: GivenLoras,
        priority: object = None,
    ) -> list[RequestOutput]:
        if given is None or isinstance(given, SamplingParams):
            given = [given or SamplingParams()] * len(prompts)
        if not isinstance(given, Sequence) or not all(isinstance(p, SamplingParams) for p in given):
            raise RequestError("`sampling_params` must be a SamplingParams, or a list of them.")
        if len(given) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts and {len(given)} SamplingParams. "
                "Give one for all, or one for each."
            )
        levels = [0] * len(prompts) if priority is None else priority
        try:
            each = list(zip(prompts, given, msgspec.convert(levels, list[Priority]), strict=True))
        except (ValueError, msgspec.ValidationError):
            message = "`priority` must be a list with a whole number for each prompt."
            raise RequestError(message, "priority") from None
        adapters = self._adapters.find(loras := one_for_each(loras, len(prompts)))
        check = self._front.admission.check
        jobs = [
            check(_job(*one, adapter, self._cache_epoch))
            for one, adapter in zip(each, adapters, strict=True)
        ]
        results = self._background.run(self._complete(prompts, jobs, show))
        for result, lora in zip(results, loras, strict=True):
            result.lora_request = lora
        return results

    async def _complete(
        self, prompts: list[_Tokenized], jobs: list[CheckedJob], show_progress: bool
    ) -> list[RequestOutput]:
        generation, wholes = await self._background.complete(jobs, show_progress)

        results = []
        first = 0
        for prompt, own in zip(prompts, (one.job.params for one in jobs), strict=True):
            tokenizer = self._front.model.tokenizer if own.detokenize else None
            choices = [completion_output(i, wholes[first + i], tokenizer) for i in range(own.n)]
            completion = generation.completions[first]
            request = completion.request
            result = RequestOutput(
                str(request.id), prompt.text, request.prompt, choices, completion.cached_tokens
            )
            scores = wholes[first].prompt_logprobs
            result.prompt_logprobs = prompt_logprobs(request.prompt, scores, tokenizer)
            result.metrics = request_metrics(generation.completions[first : first + own.n])
            results.append(result)
            first += own.n
        return results


def _job(
    tokenized: _Tokenized, given: SamplingParams, priority: int, adapter: Adapter | None, epoch: str
) -> Job:
    params = SamplingParams(**msgspec.structs.asdict(given))  # checked again, since it is mutable
    form = Form(params.structured_outputs) if params.structured_outputs else None
    return Job(
        params, [tokenized.prompt], form, epoch + tokenized.cache_salt, priority, adapter=adapter
    )


def _image_parts(data: object) -> list[Part]:
    if not isinstance(data, Mapping) or set(data) - {"image"}:
        raise RequestError("`multi_modal_data` takes only `image`.", "multi_modal_data")
    given = data.get("image", [])
    images = given if isinstance(given, list | tuple) else [given]
    parts = [{"type": "image", "image": image} for image in images]
    return list(images_in(plain_content(parts, "multi_modal_data.image")))


def _plain(setting: object) -> object:
    if isinstance(setting, os.PathLike):
        return os.fspath(setting)
    return str(setting).removeprefix("torch.") if type(setting).__module__ == "torch" else setting


def _is_one_prompt(prompts: object) -> bool:
    if isinstance(prompts, Sequence) and not isinstance(prompts, str):
        return bool(prompts) and isinstance(prompts[0], int)
    return isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__")
