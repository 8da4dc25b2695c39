from inspan.kernels.attention.text_attention import TextSpans
from inspan.kernels.linear.activation import activate_rows
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints


def launch_bert():
    TRITON.text_attention(*halves(300, 3, 12, 64).unbind(1), TextSpans(ints(2), ints(2), [99, 201]))
    activate_rows(halves(300, 3072), "gelu", gated=False)


CASES = {"BERT's attention and activation": launch_bert}
