from moeconf.trainers.common.view import View


class ToyView(View):
    scope = "toy"

    cards: int
    samples: int
