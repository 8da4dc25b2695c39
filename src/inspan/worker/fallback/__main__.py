"""A short-lived process that tells the front what a model is, before its weights are fetched."""

import sys

from inspan.core.channel import ChannelClosed, wait
from inspan.core.fallback import Survey
from inspan.core.last_words import report_failure
from inspan.core.process import channel_to_parent, die_with_parent
from inspan.diagnosis.startup import diagnosed


def main() -> int:
    die_with_parent()
    front = channel_to_parent(Survey)
    try:
        from inspan.worker.fallback.survey import survey

        while True:  # until the front hangs up
            for order in front.receive():
                front.send(survey(order.settings, order.folder))
            wait([front], None)
    except ChannelClosed:
        return 0
    except Exception as error:
        report_failure(front, diagnosed(error), "Reading the model with transformers")
        return 1


if __name__ == "__main__":
    sys.exit(main())
