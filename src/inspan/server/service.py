"""What every route works with: the front, and the rules that all protocols share."""

import time
from collections.abc import Sequence, Sized

from inspan.core.errors import RequestError
from inspan.core.limits import which_limit
from inspan.front.front import Front
from inspan.front.requests.prompts import ContextExceeded, PromptTooLong
from inspan.server.access import Access
from inspan.server.backlog import Backlog
from inspan.server.errors import HttpError, RefusalLog
from inspan.server.options import ServerOptions
from inspan.text.content import Part
from inspan.text.conversation import Message, describe_images_of_tools, image_parts


class Service:
    def __init__(self, front: Front, options: ServerOptions, is_on_loopback: bool) -> None:
        self.access = Access(options, is_on_loopback)
        self.front = front
        self.options = options
        self.limits = front.settings.request_limits
        self.backlog = Backlog(front, options.max_num_queued_reqs)
        self.refusals = RefusalLog()
        self.model_name = options.model_names[0]
        self.created = int(time.time())

    def require_model(self, name: str) -> None:
        """Raises unless that model can be used now. No name means the one that is served."""
        if name and name not in self.options.model_names and not self.options.takes_any_name:
            served = ", ".join(f"`{known}`" for known in self.options.model_names)
            message = f"The model `{name[:200]}` does not exist. This server has {served}."
            raise HttpError(404, message, param="model", code="model_not_found")
        self.front.require_ready()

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
