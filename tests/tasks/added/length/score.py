from bertc.tasks.length.predict import Measurer

from bertc.bundles.bundle import load_bundle
from bertc.metrics import Evaluation, compute_mean_scores
from bertc.readers.documents import read_documents


def evaluate(model, test, run):
    texts = list(read_documents(test))
    predictions = Measurer(load_bundle(model, Measurer.kind), run).predict(texts)
    rows = [
        {"text": text, "right": len(text), "output": prediction}
        for text, prediction in zip(texts, predictions, strict=True)
    ]
    return Evaluation(
        compute_mean_scores([{"error": abs(row["right"] - row["output"])} for row in rows]), rows
    )
