"""The sampling fields that completions, chat completions and Responses all take."""

from typing import Any

from inspan.front.requests.params import Form, SamplingParams, SharedSampling
from inspan.front.requests.prompts import Job, Priority
from inspan.server.body import Body, Label


class SamplingBody(SharedSampling, Body, kw_only=True):
    cache_salt: Label = ""
    priority: Priority = 0

    def job_with(self, form: Form | None, **more: Any) -> Job:
        shared = {name: getattr(self, name) for name in SharedSampling.__struct_fields__}
        params = SamplingParams(**shared, **more)
        return Job(params, form=form, cache_salt=self.cache_salt, priority=self.priority)
