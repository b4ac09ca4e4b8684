"""Looks at what a drafter proposes."""

from htserve.layers.sampler import Sampler
from htserve.layers.verification import OUTCOME


def watch_windows(driver, with_history=False):
    """A list that gains, after each step of one request, its last token and its drafts as one list.

    `with_history` makes that a pair: all of its tokens, and the drafts.
    """
    windows, requests, launch = [], driver.ctx.requests, driver.runner.launch

    def watching(step):
        launch(step)
        if (depth := getattr(step.work, "n_drafts", None)) is None:
            return
        batch = driver.runner.decode_steps[1, depth].batch
        ((first_row, _, n_live, position, req_index, _),) = batch.seqs.tolist()
        history = requests.history[req_index, : position + 1].tolist()
        window = batch.tokens[first_row:][:n_live].tolist()
        if n_live:
            windows.append((history, window[1:]) if with_history else window)

    driver.runner.launch = watching
    return windows


def watch_grafts(driver):
    """A list that gains the level of each leaf that a step accepts."""
    levels, launch = [], driver.runner.launch

    def watching(step):
        launch(step)
        if depth := getattr(step.work, "n_drafts", None):
            done = driver.runner.decode_steps[driver.plan.bucket(len(step.work.req_indices)), depth]
            outcomes = done.result.outcomes.cpu().numpy().view(OUTCOME)[:, 0]
            for outcome, drafts in zip(outcomes, done.batch.drafts.tolist(), strict=True):
                if (level := int(outcome["n_tokens"]) - 1) > 0 and outcome["tokens"][level - 1] != drafts[level - 1]:
                    levels.append(level)

    driver.runner.launch = watching
    return levels


def watch_chances(monkeypatch, n_likeliest=10):
    """A list that gains each draft's probability among the likeliest tokens, which is what llama.cpp logs."""
    chances, sample = [], Sampler.__call__

    def watching(self, logits, batch, picks, masks=None):
        if masks is None:  # a drafter has none
            chances.extend(logits.topk(n_likeliest).values.softmax(1)[:, 0].tolist())
        sample(self, logits, batch, picks, masks)

    monkeypatch.setattr(Sampler, "__call__", watching)
    return chances
