"""A short-lived process that tells the front what a model is, before its weights are fetched."""

from inspan.core.ipc.channel import Channel
from inspan.core.ipc.process import run_child
from inspan.core.model.fallback import Survey
from inspan.diagnosis.startup import diagnosed


def _serve(front: Channel[Survey]) -> None:
    from inspan.worker.fallback.survey import survey

    for order in front:
        front.send(survey(order.settings, order.folder))


if __name__ == "__main__":
    run_child("Reading the model with transformers", Survey, _serve, diagnosed)
