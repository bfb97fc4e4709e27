from moeconf.rules.declare import launch_error
from tests.trainers.toy.view import ToyView


@launch_error("TOY001", hint="Use more samples.", bad="toy: {cards: 8, samples: 4}", scope="toy")
def idle_cards(c):
    """Each card needs a sample."""
    toy = ToyView.of(c)
    if toy.samples < toy.cards:
        yield toy.problem(f"{toy.samples} samples for {toy.cards} cards", "samples")
