"""Hybrid layer patterns: `MEM*E|MEM*E/*E` is two pipeline segments and one MTP depth."""

from typing import NamedTuple

from moeconf.config.declare import MAX_LAYERS
from moeconf.config.plain import show
from moeconf.config.versions import Minor, Span

SYMBOLS = {
    **dict.fromkeys("MG*-E", Span()),
    "D": Span("0.18"),
    "+": Span("0.19"),
    **dict.fromkeys("CHW", Span("0.20")),
    "K": Span("0.21"),
}
_LATENT_ATTENTION = frozenset("+DCHW")
_COMPRESSION = {"C": 4, "H": 128, "W": 0}
_MIXED_ACROSS_MTP = Span(until="0.19")
"""Where the decoder and the MTP layers may differ in their kind of attention."""


class HybridPattern(NamedTuple):
    segments: list[str]
    depths: list[str]
    """The layers of each multi-token prediction depth."""

    @property
    def decoder_layers(self) -> int:
        return sum(map(len, self.segments))

    @property
    def symbols(self) -> str:
        return "".join(self.segments + self.depths)

    @property
    def latent_attention(self) -> bool:
        return not _LATENT_ATTENTION.isdisjoint(self.symbols)

    @property
    def compressed_attention(self) -> bool:
        return not _COMPRESSION.keys().isdisjoint(self.symbols)

    def compression_ratios(self, padded: bool = True) -> list[int]:
        """The ratio of each layer, or without `padded`, of each layer that has one."""
        return [_COMPRESSION.get(s, 0) for s in self.symbols if padded or s in _COMPRESSION]

    def fault(self, minor: Minor) -> str | None:
        if len(self.symbols) > MAX_LAYERS:
            return f"it passes the limit of {MAX_LAYERS:,} layers"
        known = "".join(symbol for symbol, span in SYMBOLS.items() if minor in span)
        if stray := min(set(self.symbols).difference(known), default=None):
            if stray in SYMBOLS:
                return SYMBOLS[stray].absence(f"layer symbol {stray}", minor)
            return f"{show(stray)} is none of the layer symbols {known}"
        if len(set(self.depths)) > 1:
            return "its MTP depths differ from one another"
        parts = ["".join(self.segments), *self.depths[:1]]
        if any(
            "*" in part and not _LATENT_ATTENTION.isdisjoint(part)
            for part in (parts if minor in _MIXED_ACROSS_MTP else [self.symbols])
        ):
            return "it mixes ordinary attention (*) with latent attention (+, D, C, H, W)"
        return None


def parse_hybrid(text: str) -> HybridPattern:
    decoder, *depths = text.split("/")
    return HybridPattern(decoder.split("|"), depths if any(depths) else [])
