"""The set of C kernels."""

import sys
from dataclasses import replace
from functools import partial

from inspan.kernels.cpu.attention import Attention
from inspan.kernels.cpu.bindings import DeltaNet, LookUp, NormAndAdd, RopeAndCache, Sample
from inspan.kernels.cpu.encoder import AddLayerNorm, PanelProduct, TextAttention
from inspan.kernels.cpu.library import Library
from inspan.kernels.cpu.product import Product
from inspan.kernels.moe import experts
from inspan.kernels.suite import REFERENCE, Kernels


def c_kernels(threads: int, may_round: bool = False) -> Kernels:
    """Raises BuildError. Every norm and activation is part of a product, whatever its rows."""
    library = Library(threads)
    product = Product(library, may_round)
    return replace(
        REFERENCE,
        name="c",
        fused_rows=sys.maxsize,
        look_up=LookUp(library),
        norm_and_add=NormAndAdd(library),
        add_layer_norm=AddLayerNorm(library),
        fused_product=product,
        encoder_product=PanelProduct(library, product),
        mix_experts=partial(experts.reference, project=product),
        rope_and_cache=RopeAndCache(library),
        attention=Attention(library),
        text_attention=TextAttention(library),
        delta_net=DeltaNet(library),
        sample=Sample(library),
        threads=threads,
    )
