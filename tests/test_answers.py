import numpy as np
import plain
import pytest
import torch
from support import mixed_samples, tiny

from contour_rl.data import answers
from contour_rl.data.answers import CLOSE, END, NONE, OPEN, REFUSAL
from contour_rl.policy import decoder
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.packing import Query


@pytest.mark.parametrize("count", [0, 1, 2, 15, 16])
def test_boxes_survive_a_round_trip_and_only_real_choices_are_decisions(count):
    corners = np.sort(np.random.default_rng(count).random((count, 2, 2)), axis=1).reshape(-1, 4)
    answer = answers.from_boxes(corners)
    np.testing.assert_allclose(answers.to_boxes(answer), corners, atol=0.0015)
    options = [plain.allowed(answer[:position]) for position in range(len(answer))]
    assert answers.decisions(answer).tolist() == [position for position, own in enumerate(options) if len(own) > 1]
    for position in range(len(answer) if count else 2):
        assert np.flatnonzero(answers.allowed()[position]).tolist() == sorted(options[position])


def test_swapped_corners_are_sorted_and_no_side_is_empty():
    answer = (OPEN, 800, 1000, 200, 1000, CLOSE, END)
    np.testing.assert_allclose(answers.to_boxes(answer), [[0.2, 0.999, 0.8, 1]])


def test_too_many_boxes_are_never_cut_short():
    with pytest.raises(ValueError, match="at most 16"):
        answers.from_boxes(np.zeros((17, 4)))


@pytest.mark.parametrize(("refusal", "expected"), [(0.1, 7), (0.49, 7), (0.51, NONE)])
def test_greedy_refuses_only_when_none_beats_all_coordinates_together(refusal, expected):
    probabilities = torch.zeros(1, answers.SYMBOLS)
    probabilities[0, :1000] = (1 - refusal) / 1001
    probabilities[0, 7] *= 2
    probabilities[0, NONE] = refusal
    assert decoder.likeliest(probabilities.log()).item() == expected


def queries_of(vlim, samples):
    with torch.no_grad():
        return [
            Query(view, s.expression) for view, s in zip(vlim.look([s.photo for s in samples]), samples, strict=True)
        ]


def test_even_the_extreme_draws_of_an_untrained_model_follow_the_grammar():
    vlim = load_policy("tiny-untrained", torch.device("cpu")).vlim
    uniforms = np.random.default_rng(0).random((2, 6, answers.MAX_LENGTH))
    uniforms[:, 0], uniforms[:, 1] = 0, 1 - 2**-53
    drawn = [
        one.answer
        for own in decoder.sample(vlim, vlim.prefill(queries_of(vlim, mixed_samples()[:2])), uniforms, 1).groups
        for one in own
    ]
    assert REFUSAL in drawn
    assert max(map(len, drawn)) == answers.MAX_LENGTH
    assert all(answer[at] in plain.allowed(answer[:at]) for answer in drawn for at in range(len(answer)))


def test_the_decoder_draws_from_the_distribution_that_it_reports():
    vlim, count = tiny().vlim, 600
    sample = next(sample for sample in mixed_samples() if sample.targets)
    uniforms = np.random.default_rng(0).random((1, count, answers.MAX_LENGTH))
    (drawn,) = decoder.sample(vlim, vlim.prefill(queries_of(vlim, [sample])), uniforms, 0.7).groups
    firsts = [one.answer[1] for one in drawn]
    for symbol in set(firsts):
        expected = count * np.exp(drawn[firsts.index(symbol)].log_probs[0])
        assert abs(firsts.count(symbol) - expected) < 4 * np.sqrt(expected) + 2
