"""The snippets of docs/post-training.md run, and its GRPO loop increases the reward."""

import pytest

from tests.support.snippets import run_snippets

pytest.importorskip("transformers")


def test_snippets_run_and_grpo_reward_increases(tmp_path):
    namespace = run_snippets("docs/post-training.md", tmp_path)
    first_reward, *_, last_reward = namespace["mean_rewards"]
    assert first_reward < 0.7 and last_reward > 0.85
    assert namespace["perplexity"] > 1 and namespace["head"].grad.any()
