"""What a route works with: the front of one model, and the rules that all protocols share."""

import copy
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from inspan.core.errors import RequestError, bad_setting
from inspan.core.limits import which_limit
from inspan.front.model.adapters import lora_modules
from inspan.front.requests.admission import CheckedJob
from inspan.front.requests.completion import Generation
from inspan.front.requests.prompts import ContextExceeded, Job, PromptTooLong
from inspan.front.residency.resident import Resident
from inspan.server.options import ServerOptions
from inspan.text.content import Part
from inspan.text.conversation import Message, describe_images_of_tools, image_parts

if TYPE_CHECKING:
    from inspan.server.catalog import Catalog


class Service:
    """`options` are this model's. What all the models share is in `catalog`."""

    def __init__(self, catalog: "Catalog", resident: Resident, options: ServerOptions) -> None:
        self.catalog = catalog
        self.resident = resident
        self.front = resident.front
        self.options = options
        self.limits = catalog.limits
        self.backlog = catalog.backlog
        self.model_name = options.model_names[0]  # in replies
        self.base: Service | None = None  # if this is the service of a LoRA adapter
        self.adapted: dict[str, Service] = {}
        for name in lora_modules(self.front.settings):
            self.add_adapter(name)

    def by_name(self) -> dict[str, "Service"]:
        """The names that it answers to, each with what serves it."""
        return dict.fromkeys(self.options.model_names, self) | self.adapted

    def add_adapter(self, name: str) -> None:
        if name in self.options.model_names:
            raise bad_setting(f"A model and its adapter are both called {name!r}.", "Rename one.")
        self.adapted[name] = adapted = copy.copy(self)
        adapted.model_name, adapted.base = name, self

    def check(self, job: Job) -> CheckedJob:
        """Safe in any thread."""
        if self.base and (adapters := self.front.model.adapters):
            job = job._replace(adapter=adapters.find(self.model_name))
        return self.backlog.fit(self.front.admission.check(job))

    def generate(
        self, checked: CheckedJob, streams: bool, owner: int
    ) -> AbstractContextManager[Generation]:
        """If the model is not loaded, the generation waits for it as it would for a restart."""
        return self.backlog.generate(self.front, checked, streams, owner)

    def images_of(self, messages: Sequence[Message]) -> list[Part]:
        if self.front.model.images is None:
            describe_images_of_tools(messages)
        return image_parts(messages)

    def require_choices(self, prompts: int, n: int, prompt_field: str) -> None:
        if prompts * n > self.limits.choices:
            raise RequestError(
                f"A request may ask for {self.limits.choices} choices in all, and this one has "
                f"{prompts} prompts with {n} each. Split it. {which_limit('choices')}",
                "n" if n > self.limits.choices else prompt_field,
            )

    def require_messages(self, count: int, param: str) -> None:
        """Before any is read: a template can take a tenth of a millisecond for each."""
        if count > self.limits.messages:
            size = f"`{param}` has {count:,} entries, where it may have {self.limits.messages:,}"
            raise PromptTooLong(self.front.capacity.max_model_len, size, which_limit("messages"))

    def require_room(
        self, prompt: Sized, prompt_field: str, max_tokens: int | None = None, max_field: str = ""
    ) -> None:
        """Without `max_tokens`, the front shortens the output to fit."""
        self.front.model.require_generation()
        limit = self.front.capacity.max_model_len
        if len(prompt) >= limit:
            raise ContextExceeded(
                f"This model's maximum context length is {limit} tokens, and the prompt has "
                f"{len(prompt)}, which leaves no room for a reply. Shorten the prompt.",
                prompt_field,
            )
        if max_tokens and len(prompt) + max_tokens > limit:
            raise ContextExceeded(
                f"This model's maximum context length is {limit} tokens. However, you requested "
                f"{len(prompt) + max_tokens} tokens ({len(prompt)} in the prompt, {max_tokens} in "
                f"the completion). Shorten the prompt, or ask for at most {limit - len(prompt)}.",
                max_field,
            )
