"""verl's virtual stages. Its own key chooses Megatron's schedule, and no layout is asked."""

from collections.abc import Mapping
from typing import Any

from moeconf.config.layout import LayoutError, parse_layout
from moeconf.diagnostics import Edit
from moeconf.readers.values import takes
from moeconf.rules.edits import LAYOUT, PP, VPP
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.verl.roles import MODEL_OVERRIDES, Role

_OVERLAP = "overlap_p2p_comm"


def with_virtual_stages(keys: Keys, role: Role, edit: Mapping[str, Any]) -> Edit:
    """An edit of fields, with the VPP that Megatron would work out from the layout."""
    edit = dict(edit)
    in_model = role.key(MODEL_OVERRIDES)
    if edit.keys() & {LAYOUT, PP, VPP} and edit.get(VPP) is None and role.key(VPP) not in edit:
        layout = edit[LAYOUT] if LAYOUT in edit else keys.maybe(f"{in_model}.{LAYOUT}")
        stages = _stages_on_a_rank(layout, edit[PP] if PP in edit else keys.maybe(role.key(PP)))
        if stages is not None:
            edit[VPP] = stages if stages > 1 else None
    # verl overlaps the pipeline's traffic by itself wherever there are virtual stages.
    is_interleaved = edit.get(VPP, keys.maybe(role.key(VPP))) not in (None, 1)
    if edit.get(_OVERLAP) is is_interleaved and not keys.has(f"{in_model}.{_OVERLAP}"):
        del edit[_OVERLAP]
    return edit


def _stages_on_a_rank(layout: Any, ranks: Any) -> int | None:
    """None where there is no layout, or where another rule finds fault with it."""
    if not (takes(LAYOUT, layout) and layout and type(ranks) is int and ranks > 0):
        return None
    try:
        stages, left_over = divmod(len(parse_layout(layout).stages), ranks)
    except LayoutError:
        return None
    return None if left_over else stages
