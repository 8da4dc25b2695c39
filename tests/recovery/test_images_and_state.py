"""A new worker has neither the features of an image nor a recurrent state, and gets both again."""

import os
import signal

from inspan.front.requests.completion import Completion
from tests.parity.images import assert_all_match, engine
from tests.parity.support import scored, worker
from tests.vision_models import VisionModel, noise


def test_an_answer_about_an_image_outlives_its_worker(tmp_path, monkeypatch):
    model = VisionModel("qwen3_5", tmp_path)
    reference = model.save_weights()
    text, images = f"What is in {model.mark}, would you say?", [noise(90, 41)]
    params = scored(200, logit_bias={model.config.image_token_id: -100})
    absorb = Completion.absorb
    with engine(model, "float32") as llm:
        victim = worker(llm).pid

        def absorb_and_kill(completion, output):
            absorb(completion, output)
            if len(completion.tokens) == 2:
                os.kill(victim, signal.SIGKILL)

        monkeypatch.setattr(Completion, "absorb", absorb_and_kill)
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, params)
        assert worker(llm).pid != victim
    assert_all_match(model, reference, [((text, images), result)])
