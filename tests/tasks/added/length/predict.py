from bertc.bundles.bundle import Card
from bertc.tasks.predict import Predictor


class Measurer(Predictor):
    kind = "length"
    card = Card("Length guesser", "text-classification", "import bertc\n\npass", [], {"error": "Mean error"})

    def __init__(self, bundle, run=None):
        super().__init__(bundle, run)
        self._regression_head = self.runner.linear(bundle.head["weight"], bundle.head["bias"])

    def predict(self, text):
        tokens = self.tokenizer.encode(text)
        predictions = self.runner.apply(tokens.ids, tokens.bounds, self._regression_head)
        return [part.mean().item() for part in predictions.tensor_split(tokens.bounds[1:-1].tolist())]
