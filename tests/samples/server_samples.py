"""Small models of every kind, and a real server for them on a free loopback port."""

import socket
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from threading import Thread

import torch
from bundle_samples import make_random_bundle
from predict_bundles import rigged_corrector, wild_bundle

from bertc.kinds import get_predictor_class
from bertc.server.app import create_app
from bertc.server.connections import create_server
from bertc.server.models import ServedModel

TOKEN = "a-token-for-the-tests"


@cache
def get_predictors():
    backbone = wild_bundle("backbone")
    head = {
        "labels.weight": torch.randn(2, 64) / 4,
        "labels.bias": torch.zeros(2),
        "ends.weight": torch.randn(2, 64),
    }
    info = {"window": 64, "labels": ["好", "坏"], "label_counts": [2, 1], "abstains": False}
    info["longest_answer"] = 5
    bundles = [
        rigged_corrector(),
        make_random_bundle("tagger"),
        backbone,
        replace(backbone, kind="cloze", head={}),
    ]
    for kind in ("classification", "sentence_pairs", "questions"):
        bundles.append(replace(backbone, kind=kind, head=head, info=info))
    return {bundle.kind: get_predictor_class(bundle.kind)(bundle) for bundle in bundles}


def create_test_app(*kinds, token=None):
    return create_app(
        [ServedModel(kind, get_predictors()[kind]) for kind in kinds or get_predictors()], token
    )


@contextmanager
def run_server(app, port=0):
    server = create_server(app)
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
