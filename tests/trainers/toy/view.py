from moeconf.trainers.common.view import View


class ToyView(View):
    scope = "toy"

    cards: int
    samples: int
    prompt: int
    answer: int
    budget: int
    """The tokens that a GPU scores at once."""
    chunk: int
    park: int
    share: int
    """The engine's percentage of a card."""
