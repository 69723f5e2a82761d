"""DECT-GRPO the slow way: one rollout at a time, one ordinary row of tokens, loops over decisions, nothing shared.

It takes the networks and the prompt's ids from the package. Packing, the grammar, transport, advantages, replay
and the loss are all written again here from their definitions.
"""

import math

import numpy as np
import torch

from contour_rl.data import masks
from contour_rl.data.answers import CLOSE, END, NONE, OPEN
from contour_rl.policy.eass import describe_state
from contour_rl.policy.readout import Readout


def transport(quality, epsilon=0.05, dustbin=0.25):
    """Sinkhorn in float64, swept until the marginals stop moving. Gives the reward, the credits and the plan."""
    m, n = quality.shape
    if not m or not n:
        return (0.0 if n else 1 / (1 + m)), np.zeros(m), np.zeros((m, n))
    kernel = np.exp(np.pad(quality, (0, 1), constant_values=dustbin) / epsilon)
    rows, columns, v = np.r_[np.ones(m), n], np.r_[np.ones(n), m], np.ones(n + 1)
    for sweep in range(3_000_000):
        u = rows / (kernel @ v)
        v = columns / (u @ kernel)
        if sweep % 50 == 0 and np.abs(u * (kernel @ v) - rows).max() < 1e-9:
            break
    else:
        raise AssertionError("the plain solver did not converge")
    plan = (u[:, None] * kernel * v)[:m, :n]
    credits, coverage = (plan * quality).sum(axis=1), (plan * quality).sum(axis=0)
    total = credits.mean() + coverage.mean()
    return (2 * credits.mean() * coverage.mean() / total if total else 0.0), credits, plan


def allowed(prefix):
    """The symbols that may follow `prefix`."""
    if not prefix:
        return [OPEN]
    if NONE in prefix:
        return [CLOSE] if prefix[-1] == NONE else [END]
    if prefix[-1] == CLOSE:
        return [END] if prefix.count(CLOSE) == 16 else [OPEN, END]
    if prefix[::-1].index(OPEN) == 4:
        return [CLOSE]
    return [*range(1001), *([NONE] if len(prefix) == 1 else [])]


def language_pass(vlim, sample, answer, temperature):
    """Stock transformers on one causal row. Gives each decision's position and log-prob, and the read-outs."""
    (view,) = vlim.look([sample.photo])
    root = vlim.prompter.opening + vlim.prompter.photo(len(view.features))
    branch = vlim.prompter.branch(sample.expression)
    ids = torch.tensor([*root, *branch.ids, *(vlim.prompter.answer_ids[symbol] for symbol in answer)])
    image = ids == vlim.prompter.image_id
    embeddings = vlim.language.get_input_embeddings()(ids).clone()
    embeddings[image] = vlim.projector(view.features.detach())
    outputs = []
    hooks = [
        b.register_forward_hook(lambda _, __, out: outputs.append(out[0].detach())) for b in vlim.language.model.layers
    ]
    result = vlim.language(inputs_embeds=embeddings[None], output_hidden_states=True, use_cache=False)
    for hook in hooks:
        hook.remove()

    start, log_probs = len(root) + len(branch.ids), {}
    for position, symbol in enumerate(answer):
        options = allowed(answer[:position])
        assert symbol in options
        if len(options) > 1:
            logits = result.logits[0, start + position - 1, [vlim.prompter.answer_ids[option] for option in options]]
            log_probs[position] = (logits / temperature).log_softmax(0)[options.index(symbol)]

    opens = [] if NONE in answer else [position for position, symbol in enumerate(answer) if symbol == OPEN]
    if not opens:
        return log_probs, None
    boxes = []
    for at in opens:
        (x1, x2), (y1, y2) = sorted(answer[at + 1 : at + 5 : 2]), sorted(answer[at + 2 : at + 5 : 2])
        x1, y1 = min(x1, 999), min(y1, 999)
        boxes.append([x1 / 1000, y1 / 1000, max(x2, x1 + 1) / 1000, max(y2, y1 + 1) / 1000])
    words = [len(root) + index for index in branch.expression]
    final = result.hidden_states[-1][0].detach()
    return log_probs, Readout(
        views=[view],
        grids=[outputs[len(outputs) // 2][image].view(*view.grid, -1)],
        instances_per_photo=[len(boxes)],
        expression_states=torch.stack([outputs[block][words] for block in vlim.routed_blocks])[None],
        expression_mask=torch.ones(1, len(words), dtype=torch.bool),
        features=torch.stack([final[start + at : start + at + 6].mean(0) for at in opens]),
        boxes=torch.tensor(boxes),
        photo_sizes=torch.tensor([view.size] * len(boxes)).float(),
        query_of=torch.zeros(len(boxes), dtype=torch.long),
        siblings=torch.arange(len(boxes)).expand(len(boxes), -1),
    )


def action_log_probs(head, readout, actions, routes, deviation):
    """[instances, cycles, vertices, chunk], for the actions and routes that were played."""
    scene = head.observe(readout)
    actions = torch.tensor(actions[:, :, : len(scene.rings.index)])
    points = scene.rings.ellipse()
    moved, by_cycle = torch.zeros_like(points), []
    for cycle in range(head.config.cycles):
        state = describe_state(scene.rings, points, moved, scene.photo_sizes, cycle / (head.config.cycles - 1))
        routing = head.router(scene.candidates, state, cycle, head.supervised_steps, torch.tensor(routes[:, cycle]))
        coordinates = torch.cat([2 * points, 2 * scene.rings.to_photo(points) - 1], dim=-1)
        profiles = head.sampler(scene.pixels, scene.rings, points)
        mean = head.decoder(profiles, coordinates, cycle, scene.surroundings, routing.states)
        by_cycle.append(torch.distributions.Normal(mean, deviation).log_prob(actions[:, cycle]).sum(-1))
        moved = sum(head.config.step_bound * actions[:, cycle, :, step].tanh() for step in range(head.config.chunk))
        points = points + moved
    return torch.stack(by_cycle, dim=1)


def _standardised(values, floor):
    values = np.array(values)
    return (values - values.mean()) / values.std() if len(values) and values.std() >= floor else 0 * values


def _tilted(advantage, credits, weights):
    centred = credits - sum(credits * weights) / sum(weights)
    top = max(abs(centred))
    return [advantage + 0.5 * abs(advantage) * (value / top if top >= 1e-6 else 0) for value in centred]


def _inside(point, ring):
    """The even-odd rule."""
    (x, y), (x0, y0), (x1, y1) = point, ring.T, np.roll(ring, -1, axis=0).T
    spans = (y0 > y) != (y1 > y)
    return (x0[spans] + (y - y0[spans]) * (x1 - x0)[spans] / (y1 - y0)[spans] < x).sum() % 2 == 1


def _vertex_gains(calm, sampled, plan, quality, unions, truths):
    height, width = truths[0].shape
    calm, sampled = calm * (width, height), sampled * (width, height)
    midway, gains = (calm + sampled) / 2, [0] * len(calm)
    for start in range(len(calm)):
        end = (start + 1) % len(calm)
        dx, dy = calm[end] - calm[start]
        normal = np.array([dy, -dx])
        if _inside((calm[start] + calm[end]) / 2 + 1e-7 * normal, calm):
            normal = -normal
        for along in (1 / 8, 3 / 8, 5 / 8, 7 / 8):
            x, y = map(math.floor, midway[start] + along * (midway[end] - midway[start]))
            if 0 <= x < width and 0 <= y < height:
                on = [int(truth[y, x]) for truth in truths]
                worth = sum(plan[j] * (m - (1 - m) * quality[j]) / unions[j] for j, m in enumerate(on))
                gains[start] += (1 - along) * (sampled[start] - calm[start]) @ normal * worth / 4
                gains[end] += along * (sampled[end] - calm[end]) @ normal * worth / 4
    return gains


def advantages(group, estimator):
    """For each rollout, the advantage at each position of its answer; for each instance, that of each vertex."""
    photo, contours = group.sample.photo, group.contours
    truths = [masks.decode(mask) for mask in group.sample.masks]
    counts = contours.vertex_counts

    def measured(rings):
        drawn = [
            masks.decode(masks.from_ring(r[:c], photo.height, photo.width)) for r, c in zip(rings, counts, strict=True)
        ]
        shape = (len(drawn), len(truths))
        both = np.array([[(a & b).sum() for b in truths] for a in drawn]).reshape(shape)
        either = np.array([[(a | b).sum() for b in truths] for a in drawn]).reshape(shape)
        return both / either, either

    (calm, unions), (sampled, _) = measured(contours.calm), measured(contours.sampled)
    solved = [transport((sampled if estimator == "shared" else calm)[span]) for span in group.spans]
    overall = _standardised([reward for reward, _, _ in solved], 0.02) * (1 if truths else 0.5)

    tokens = []
    for rollout, advantage, (_, credits, _) in zip(group.rollouts, overall, solved, strict=True):
        by_box = _tilted(advantage, credits, np.array([4] + [5] * (len(credits) - 1))) if len(credits) else []
        flat = [value for value in by_box for _ in range(6)]
        tokens.append(flat + [advantage] * (len(rollout.answer) - len(flat)))

    actions = [np.zeros(count) for count in counts]
    plan = np.concatenate([plan for _, _, plan in solved])
    touching = [i for i in range(len(counts)) if calm[i].any()]
    if truths and estimator == "shared":
        for span, advantage, (_, credits, _) in zip(group.spans, overall, solved, strict=True):
            for own, value in zip(
                actions[span], _tilted(advantage, credits, counts[span]) if len(credits) else [], strict=True
            ):
                own[:] = value
    elif estimator == "paired":
        gains = [plan[i] @ sampled[i] - plan[i] @ calm[i] for i in touching]
        for i, value in zip(touching, _standardised(gains, 0.001), strict=True):
            actions[i][:] = value
    elif touching:
        gains = []
        for i in touching:
            rings = (contours.calm[i, : counts[i]], contours.sampled[i, : counts[i]])
            gains += _vertex_gains(*rings, plan[i], calm[i], unions[i], truths)
        values = iter(_standardised(gains, 0.001 / counts[touching].mean()))
        for i in touching:
            actions[i][:] = [next(values) for _ in range(counts[i])]
    return tokens, actions


def _surrogate(log_prob, old, advantage):
    ratio = (log_prob - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def loss(policy, reference, groups, estimator, temperature=0.7, deviation=0.05):
    total = 0
    for group in groups:
        tokens, actions = advantages(group, estimator)
        for rollout, span, by_position in zip(group.rollouts, group.spans, tokens, strict=True):
            log_probs, readout = language_pass(policy.vlim, group.sample, rollout.answer, temperature)
            if any(by_position):
                with torch.no_grad():
                    anchors, _ = language_pass(reference.vlim, group.sample, rollout.answer, temperature)
                for index, (position, log_prob) in enumerate(log_probs.items()):
                    old = float(rollout.log_probs[index])
                    weight = min(2, math.exp(old - rollout.engine_log_probs[index]))
                    gap = anchors[position] - log_prob
                    term = weight * _surrogate(log_prob, old, by_position[position]) + 0.02 * (gap.exp() - gap - 1)
                    total = total + term / len(log_probs)
            if any(own.any() for own in actions[span]):
                played = group.contours
                new = action_log_probs(policy.contour, readout, played.actions[span], played.routes[span], deviation)
                terms = []
                for now, old, own in zip(new, played.log_probs[span], actions[span], strict=True):
                    real = slice(len(own))
                    terms.append(
                        _surrogate(now[:, real], torch.tensor(old[:, real]), torch.tensor(own)[:, None]).flatten()
                    )
                total = total + torch.cat(terms).mean()
    return total / sum(len(group.rollouts) for group in groups)
