from itertools import pairwise, product

import numpy as np
import torch
import torchcrf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from bertc.model.crf import CRF
from bertc.model.packing import Packing
from bertc.model.viterbi import decode_best_tags
from bertc.tasks.tagger.decode import Scheme

property_settings = settings(derandomize=True, max_examples=25, deadline=None)
sentence_lengths = st.lists(st.integers(1, 37), min_size=1, max_size=8).map(np.array)


def create_crf_pair(tag_count, allowed=None):
    """Return a `CRF` and a pytorch-crf reference with equal scores, where forbidden transitions get -1e5."""
    all_allowed = (
        torch.ones(tag_count, dtype=bool),
        torch.ones(tag_count, dtype=bool),
        torch.ones(tag_count, tag_count, dtype=bool),
    )
    crf, reference = CRF(allowed or all_allowed), torchcrf.CRF(tag_count, batch_first=True).double()
    for parameter, reference_parameter, is_allowed in zip(
        crf.parameters(), reference.parameters(), allowed or all_allowed, strict=True
    ):
        parameter.data.normal_()
        reference_parameter.data.copy_(parameter.data.masked_fill(~torch.as_tensor(is_allowed), -1e5))
    return crf, reference


def decode_tags(crf, emissions, lengths):
    bounds = np.r_[0, lengths.cumsum()]
    scores = emissions.clone()
    scores[bounds[:-1]] += crf.start_transitions.detach()
    scores[bounds[1:] - 1] += crf.end_transitions.detach()
    return decode_best_tags(scores.numpy(), crf.transitions.detach().float().numpy(), bounds).tolist()


@property_settings
@given(
    sentence_lengths,
    st.sampled_from([None, Scheme.for_words(), Scheme.for_entities(2), Scheme.for_entities(6)]),
    st.sampled_from([1, 30]),
)
def test_packed_loss_and_gradients_match_pytorch_crf(lengths, scheme, confidence):
    torch.manual_seed(0)
    tag_count = len(scheme) if scheme else 5
    crf, reference = create_crf_pair(tag_count, scheme and scheme.get_allowed_transitions())
    emissions = (confidence * torch.randn(lengths.sum(), tag_count)).requires_grad_()
    tags = np.array(decode_tags(reference, torch.randn(lengths.sum(), tag_count), lengths))
    packing = Packing.from_lengths(lengths, 37)
    rows = torch.randn(packing.positions.size, tag_count).index_put(
        (torch.from_numpy(packing.slots),), emissions
    )
    arrays = packing.scatter_values(tags), packing.positions, packing.scatter_values(tags >= 0)
    loss = crf(rows.unflatten(0, (-1, 37)), *map(torch.from_numpy, arrays)).sum()

    parts = zip(
        emissions.double().split(lengths.tolist()), torch.tensor(tags).split(lengths.tolist()), strict=True
    )
    expected = -sum(reference(scores[None], path[None]) for scores, path in parts)
    torch.testing.assert_close(loss, expected.float())
    gradients = torch.autograd.grad(loss, [emissions, *crf.parameters()])
    expected_gradients = torch.autograd.grad(
        expected, [emissions, *reference.parameters()], materialize_grads=True
    )
    torch.testing.assert_close(gradients, expected_gradients, check_dtype=False)


def test_unlabelled_row_has_zero_loss_and_gradient():
    crf, emissions = (
        CRF(Scheme.for_words().get_allowed_transitions()),
        torch.randn(2, 8, 4, requires_grad=True),
    )
    zeros = torch.zeros(2, 8, dtype=torch.int64)
    loss = crf(emissions, zeros, zeros, zeros > 0).sum()
    loss.backward()
    assert abs(loss) < 1e-9
    assert all(tensor.grad.abs().max() < 1e-9 for tensor in (emissions, *crf.parameters()))


@property_settings
@given(sentence_lengths, st.integers(1, 13))
def test_viterbi_paths_match_pytorch_crf(lengths, tag_count):
    torch.manual_seed(0)
    _, reference = create_crf_pair(tag_count)
    emissions = torch.randn(lengths.sum(), tag_count)
    expected = [
        tag for part in emissions.double().split(lengths.tolist()) for tag in reference.decode(part[None])[0]
    ]
    assert decode_tags(reference, emissions, lengths) == expected


def test_viterbi_matches_exhaustive_search_with_forbidden_transitions():
    torch.manual_seed(0)
    for _ in range(20):
        scores, transitions = torch.randn(5, 3), torch.randn(3, 3)
        scores[:, 1:][torch.rand(5, 2) < 0.3] = -torch.inf
        transitions[1:][torch.rand(2, 3) < 0.5] = -torch.inf
        emission_scores, transition = scores.tolist(), transitions.tolist()
        totals = {
            path: sum(emission_scores[position][tag] for position, tag in enumerate(path))
            + sum(transition[i][j] for i, j in pairwise(path))
            for path in product(range(3), repeat=5)
        }
        assert tuple(decode_best_tags(scores.numpy(), transitions.numpy(), np.array([0, 5]))) == max(
            totals, key=totals.get
        )


def test_single_sentence_decoding_matches_batch_decoding():
    rng = np.random.default_rng(0)
    for tag_count in (1, 4, 13):
        # Integer scores produce many ties.
        scores, transitions = (
            rng.integers(3, size=(n, tag_count)).astype(np.float32) for n in (90, tag_count)
        )
        bounds = np.array([0, 1, 3, 40, 90])
        single_results = [
            decode_best_tags(scores[a:b], transitions, np.array([0, b - a])) for a, b in pairwise(bounds)
        ]
        assert (
            np.concatenate(single_results).tolist() == decode_best_tags(scores, transitions, bounds).tolist()
        )


def test_tie_breaking_is_independent_of_sentence_offset():
    alternate = np.array([[0.0, 1.0], [1.0, 0.0]])
    paths = {
        tuple(
            decode_best_tags(np.zeros((offset + 7, 2)), alternate, np.array([0, offset, offset + 7]))[offset:]
        )
        for offset in range(1, 10)
    }
    assert len(paths) == 1


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def count_operations(length):
    with torch.device("meta"):  # Meta tensors have no data, so a read to the host would fail.
        crf, zeros = (
            CRF(Scheme.for_words().get_allowed_transitions()).to("meta"),
            torch.zeros(2, length, dtype=torch.int64),
        )
        with OperationCounter() as counter:
            crf(torch.zeros(2, length, 4), zeros, zeros, zeros > 0).sum().backward()
    return counter.count


def test_operation_count_is_logarithmic_in_length():
    assert count_operations(1024) < 2 * count_operations(32)


@property_settings
@given(st.lists(st.integers(0, 8), min_size=1, max_size=12))
def test_allowed_paths_are_exactly_those_that_round_trip_through_spans(tags):
    scheme, tags = Scheme.for_entities(2), np.array(tags)
    first, last, transition = scheme.get_allowed_transitions()
    for path in (tags, scheme.encode(len(tags), *scheme.decode(tags, np.arange(len(tags)) == 0))):
        round_trip = scheme.encode(len(path), *scheme.decode(path, np.arange(len(path)) == 0))
        assert (
            bool(first[path[0]] & last[path[-1]] & transition[path[:-1], path[1:]].all())
            == (round_trip == path).all()
        )
